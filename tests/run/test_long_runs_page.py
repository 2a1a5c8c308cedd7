"""Runs the commands of docs/long_runs.md, in their order."""

import re
import shlex
from pathlib import Path

from processes import ROOT

from mmoptim_ext.cli import main

SMALL = ['model.depth=1', 'train_dataloader.dataset.indices=128']


def test_the_recipes(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path('configs').symlink_to(ROOT / 'configs')
    page = (ROOT / 'docs/long_runs.md').read_text().replace('\\\n', '')
    logs = []
    for command in re.findall(r'^mmoptim (train .*)', page, re.MULTILINE):
        assert main([*shlex.split(command), '--cfg-options', *SMALL]) == 0
        logs.append(capsys.readouterr().out)
    first, extended, rolled_back, cooled, rebatched = logs
    assert 'nothing to resume' in first
    assert re.search('Resumed from .*epoch_60.pth', extended)
    assert 'max_epochs 60 -> 80' in extended
    assert 'rolls back' in rolled_back
    assert len(set(re.search(r'lr (\S+) -> (\S+)', cooled).groups())) == 1
    assert not re.search('not exact', extended + rolled_back + cooled)
    assert re.search('Resumed from .*epoch_80.pth', rebatched)
    assert 'batch_size 64 -> 32' in rebatched
