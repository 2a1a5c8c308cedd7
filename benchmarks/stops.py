"""Stop runs at random moments, and compare them with unbroken ones.

python benchmarks/stops.py --stops 200    real processes, with SIGTERM and SIGKILL
python benchmarks/stops.py --seeds 300    runs made of users' kinds of samplers, data sets and hooks
"""

import argparse
import collections
import contextlib
import gc
import itertools
import os
import sys
import tempfile
from pathlib import Path

TESTS = Path(__file__).resolve().parents[1] / 'tests'


def stop_processes(first_seed: int, stops: int) -> None:
    from soak import trial

    sent: collections.Counter = collections.Counter()
    for seed in itertools.count(first_seed):
        with tempfile.TemporaryDirectory() as folder:
            sent += trial(Path(folder), seed, stops=min(14, stops - sent.total()))
        print(f'seed {seed} ends as unbroken; so far {dict(sent)}', flush=True)
        if sent.total() >= stops:
            break


def stop_users_parts(first_seed: int, seeds: int) -> int:
    """Print the counts, and return how many runs were wrong."""
    from soak_parts import trial

    counts = dict(equal=0, said=0, wrong=0)
    with open(os.devnull, 'w') as nowhere:
        for seed in range(first_seed, first_seed + seeds):
            with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(nowhere):
                verdict, reason = trial(Path(folder), seed)
                gc.collect()  # ends the finished runs' persistent workers
            counts[verdict] += 1
            print(f'seed {seed}: {verdict}  {reason}'.rstrip(), flush=True)
    print(', '.join(f'{count} {verdict}' for verdict, count in counts.items()))
    return counts['wrong']


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    amount = parser.add_mutually_exclusive_group()
    amount.add_argument('--stops', type=int, default=200)
    amount.add_argument('--seeds', type=int)
    parser.add_argument('--first-seed', type=int, default=0)
    args = parser.parse_args()
    sys.path.insert(0, str(TESTS))
    if args.seeds is None:
        stop_processes(args.first_seed, args.stops)
    elif stop_users_parts(args.first_seed, args.seeds):
        sys.exit(1)


if __name__ == '__main__':
    main()
