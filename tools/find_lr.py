"""`mmoptim find-lr`, from a checkout."""

import sys
from pathlib import Path

sys.path[0] = str(Path(__file__).resolve().parents[1])

from mmoptim_ext.cli import main

if __name__ == '__main__':
    sys.exit(main(['find-lr', *sys.argv[1:]]))
