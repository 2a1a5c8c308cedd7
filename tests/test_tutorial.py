"""Follows docs/tutorial.md from top to bottom, and the README's first screen."""

import re
import shlex
import signal
import subprocess
import sys
import time

import pytest
from processes import ROOT, Job, child_env

from mmoptim_ext import load_checkpoint

pytest.importorskip('sklearn')
pytest.importorskip('mmcv')

CTRL_C = '^C'
# `Job` forks from a server, so each command has to move to the reader's folder by itself.
MMOPTIM = """
import os, sys
from mmoptim_ext.cli import main
os.chdir(os.environ['FOLDER'])
sys.exit(main())
"""
PYTHON = """
import os, runpy, sys
os.chdir(os.environ['FOLDER'])
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name='__main__')
"""
PROGRAMS = dict(mmoptim=MMOPTIM, python=PYTHON)


def code_blocks(page):
    """Return the language and the text of each block."""
    return re.findall(r'^```(\w+)\n(.*?)^```', (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)


def first_missing(shown, output, is_exact):
    """Return the first shown line that the output lacks, in order. `...` stands for any text."""

    def plain(line):
        line = ' '.join(line.split()).replace('[ ', '[')  # the log pads its counts
        return line if is_exact else re.sub(r'\d[\d.]*(e[-+]\d+)?', '#', line)

    lines = map(plain, output.splitlines())
    for wanted in shown.splitlines():
        pattern = '.*'.join(re.escape(plain(part)) for part in wanted.split('...'))
        if wanted and not any(re.search(pattern, line) for line in lines):
            return wanted
    return None


def follow(command, shown, folder):
    """Run a command, press Ctrl-C where the page shows it, and compare the output with the page."""
    program, *arguments = shlex.split(command)
    before, ctrl_c, after = shown.partition(CTRL_C)
    with Job(None, '-c', PROGRAMS[program], *arguments, FOLDER=str(folder), COLUMNS='100') as job:
        if ctrl_c:
            deadline = time.monotonic() + 240
            while first_missing(before, job.output, is_exact=False):
                assert job.is_running and time.monotonic() < deadline, job.output
                time.sleep(0.02)
            job.signal_groups(signal.SIGINT)
        assert job.wait() == [130 if ctrl_c else 0], job.output
        # Losses depend on the CPU, and the iteration of the stop on the reader.
        is_exact = not re.search('train|find-lr', command)
        assert first_missing(before + after, job.output, is_exact) is None, job.output
        return job.output


def last_number(after, text):
    return float(re.findall(rf'{after}\s*([\d.e-]*\d)', text)[-1])


def test_the_tutorial_runs_and_prints_what_it_shows(tmp_path):
    _install, *blocks = code_blocks('docs/tutorial.md')
    # The reader needs time to press Ctrl-C. A tenth of the run reaches nearly the same accuracy.
    blocks = [(language, text.replace('4000', '400')) for language, text in blocks]
    printed = ''
    for (language, text), (next_language, next_text) in zip(blocks, [*blocks[1:], (None, '')]):
        if language == 'py':
            (tmp_path / re.match(r'# (\S+)', text)[1]).write_text(text)
        elif language == 'bash':
            assert next_language == 'text', f'The page shows no output for {text}'
            printed += follow(text, next_text, tmp_path)

    page = (ROOT / 'docs/tutorial.md').read_text()
    assert 1 / 3 < last_number('Suggested lr:', printed) / last_number('Suggested lr:', page) < 3
    assert last_number('accuracy:', printed) == pytest.approx(last_number('accuracy:', page), abs=3)


# A project that knows nothing of this package. Its model sends the Ctrl-C itself, in its first run.
YOUR_CONFIG = """
custom_imports = dict(imports=['your_model'])
model = dict(type='Net')
train_dataloader = dict(
    dataset=dict(type='Points'), sampler=dict(type='DefaultSampler'), batch_size=2,
    collate_fn=dict(type='default_collate'))
train_cfg = dict(by_epoch=True, max_epochs=2)
optim_wrapper = dict(optimizer=dict(type='SGD', lr=0.1, momentum=0.9, weight_decay=0.05))
default_hooks = dict(checkpoint=dict(type='CheckpointHook', filename_tmpl='mine_{}.pth'))
custom_hooks = [dict(type='EMAHook')]
work_dir = 'run'
"""
YOUR_MODEL = """
import os, signal, torch
from mmengine import DATASETS, MODELS, MessageHub
from mmengine.model import BaseModel

DATASETS.register_module('Points', module=lambda: [dict(points=row) for row in torch.eye(8)])
is_first_run = not os.path.exists('run')

@MODELS.register_module()
class Net(BaseModel):
    def __init__(self):
        super().__init__()
        self.fc = torch.nn.Linear(8, 1)

    def forward(self, points, mode):
        if is_first_run and MessageHub.get_current_instance().get_info('iter') == 2:
            signal.raise_signal(signal.SIGINT)
        return dict(loss=self.fc(points).square().mean())
"""
YOUR_SCRIPT = """
import sys
from mmengine.config import Config
from mmengine.runner import Runner

sys.path.insert(0, '.')
Runner.from_cfg(Config.fromfile(sys.argv[1])).train()
"""


def test_the_readmes_lines_work_in_another_project_and_keep_its_hooks(tmp_path):
    _scripts, (_, config), (_, commands), *_ = code_blocks('README.md')
    explain, train = (line.partition('#')[0] for line in commands.splitlines())
    (tmp_path / 'tools').mkdir()
    (tmp_path / 'tools/train.py').write_text(YOUR_SCRIPT)
    (tmp_path / 'your_model.py').write_text(YOUR_MODEL)
    (tmp_path / 'your_config.py').write_text(YOUR_CONFIG)
    (tmp_path / 'new.py').write_text(config)
    follow(explain, 'decayed: 1 tensor ... not decayed: 1 tensor', tmp_path)

    # A new interpreter, since `Job` has already imported this package.
    command = [sys.executable, *shlex.split(train)[1:]]
    first = subprocess.run(
        command, cwd=tmp_path, env=child_env(), capture_output=True, text=True, timeout=240
    )
    assert first.returncode == 130, first.stdout + first.stderr
    assert 'resume_iter_3.pth at iteration 3' in follow(train, '', tmp_path)

    saved = load_checkpoint(str(tmp_path / 'run/mine_2.pth'))
    assert saved['ema_state_dict']['steps'] == 8
    groups = saved['optimizer']['param_groups']
    decays = {name: g['weight_decay'] for g in groups for name in g['param_names']}
    assert decays == {'fc.weight': 0.05, 'fc.bias': 0}
