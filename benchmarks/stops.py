"""Stop real runs at random moments with SIGTERM and SIGKILL, and compare them with unbroken ones.

python benchmarks/stops.py --stops 200
"""

import argparse
import collections
import itertools
import sys
import tempfile
from pathlib import Path

TESTS = Path(__file__).resolve().parents[1] / 'tests'


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('--stops', type=int, default=200)
    parser.add_argument('--first-seed', type=int, default=0)
    args = parser.parse_args()
    sys.path.insert(0, str(TESTS))
    from soak import trial

    sent: collections.Counter = collections.Counter()
    for seed in itertools.count(args.first_seed):
        with tempfile.TemporaryDirectory() as folder:
            sent += trial(Path(folder), seed, stops=min(14, args.stops - sent.total()))
        print(f'seed {seed} ends as unbroken; so far {dict(sent)}', flush=True)
        if sent.total() >= args.stops:
            break


if __name__ == '__main__':
    main()
