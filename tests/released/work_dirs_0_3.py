"""Whole work dirs, as release 0.3 left them. Run with that release, this writes the fixture."""

import json
import shutil
import sys
import tarfile
from pathlib import Path

from stopped_runs import PLAIN_SGD, Kills, leg, saving, stop_after
from toy_runs import VALIDATION, by_iteration

ARCHIVE = Path(__file__).parents[1] / 'fixtures/release_0.3_work_dirs.tar.xz'
SETTINGS = by_iteration(24, val_interval=4) | saving(4, save_best='toy/loss') | VALIDATION
OTHER_LR = dict(optim_wrapper=dict(optimizer=PLAIN_SGD['optimizer'] | dict(lr=0.005)))


def stopped(folder):
    leg(folder, stop_after(10), **SETTINGS)


def rolled_back(folder):
    leg(folder, Kills(17), **SETTINGS)
    leg(folder, Kills(10), resume_from=folder / 'iter_4.pth', **SETTINGS | OTHER_LR)


def just_rolled_back(folder):
    leg(folder, Kills(13), **SETTINGS)
    leg(folder, Kills(6), resume_from=folder / 'iter_4.pth', **SETTINGS)


def two_runs(folder):
    leg(folder, Kills(13), **SETTINGS)
    leg(folder, stop_after(6), **SETTINGS | OTHER_LR)


CASES = stopped, rolled_back, just_rolled_back, two_runs


def resumed(folder):
    """Return the first iteration of a resume, and its last weights."""
    run = leg(folder, resume=True, **SETTINGS)
    return dict(first=run.first, weights=run.weights[0]['head.weight'].flatten().tolist())


def _anonymous(member):
    member.uid, member.gid, member.uname, member.gname, member.mtime = 0, 0, '', '', 0
    return member


if __name__ == '__main__':
    top = Path(sys.argv[1])
    with tarfile.open(ARCHIVE, 'w:xz') as archive:
        for case in CASES:
            case(folder := top / case.__name__)
            for path in sorted(folder.iterdir()):
                if path.is_dir():
                    shutil.rmtree(path)  # logs
                elif path.suffix != '.py' and path.name != '.lock':
                    archive.add(path, path.relative_to(top), filter=_anonymous)
        record = {case.__name__: resumed(top / case.__name__) for case in CASES}
        (top / 'record.json').write_text(json.dumps(record))
        archive.add(top / 'record.json', 'record.json', filter=_anonymous)
