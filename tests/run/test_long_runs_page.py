"""Runs the commands of docs/long_runs.md, in their order."""

import re
import shlex
from pathlib import Path

from processes import ROOT

from mmoptim_ext.cli import main
from mmoptim_ext.examples.data import ExampleDigits


def test_the_recipes(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(ExampleDigits, '__len__', lambda self: 8)  # one iteration in an epoch
    Path('configs').symlink_to(ROOT / 'configs')
    page = (ROOT / 'docs/long_runs.md').read_text().replace('\\\n', '')
    logs = []
    for command in re.findall(r'^mmoptim (train .*)', page, re.MULTILINE):
        assert main(shlex.split(command)) == 0
        logs.append(capsys.readouterr().out)
    first, extended, rolled_back, cooled, rebatched = logs
    assert 'Resumed from' not in first
    assert re.search('Resumed from .*epoch_48.pth', extended)
    assert 'max_epochs 48 -> 72' in extended
    assert re.search('Moved .*epoch_72.pth.* To go back: --resume .*earlier/1/', rolled_back)
    assert len(set(re.search(r'lr (\S+) -> (\S+)', cooled).groups())) == 1
    assert not re.search('not exact', extended + rolled_back + cooled)
    assert re.search('Resumed from .*epoch_72.pth', rebatched)
    assert 'batch_size 64 -> 32' in rebatched
