"""The packages' own scripts read the logs of a run with `OptimMonitorHook`."""

import runpy
import sys
from pathlib import Path

import pytest
from toy_runs import VALIDATION, train


@pytest.mark.parametrize(
    ('package', 'command'),
    [
        ('mmpretrain', 'plot_curve LOG --keys loss toy/loss --out plot.png'),
        ('mmpretrain', 'cal_train_time LOG'),
    ],
)
def test_analyze_logs(tmp_path, monkeypatch, capsys, package, command):
    script = 'analyze_logs.py'
    root = Path(pytest.importorskip(package).__file__).parent
    runner = train(
        tmp_path,
        custom_hooks=[dict(type='OptimMonitorHook', interval=3)],
        default_hooks=dict(logger=dict(type='LoggerHook', interval=2)),
        **VALIDATION,
    )
    log = Path(runner.log_dir) / 'vis_data/scalars.json'
    assert 'grad_norm/head' in log.read_text()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, 'argv', [script, *command.replace('LOG', str(log)).split()])
    runpy.run_path(str(root / '.mim/tools/analysis_tools' / script), run_name='__main__')
    assert (tmp_path / 'plot.png').exists() or 'average iter time' in capsys.readouterr().out
