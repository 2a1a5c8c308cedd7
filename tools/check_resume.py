"""`mmoptim check-resume`, from a checkout."""

import sys
from pathlib import Path

sys.path[0] = str(Path(__file__).resolve().parents[1])

from mmoptim_ext.cli import main

if __name__ == '__main__':
    sys.exit(main(['check-resume', *sys.argv[1:]]))
