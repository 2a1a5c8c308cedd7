"""Follows docs/tutorial.md from top to bottom, and the README's first screen."""

import re
import shlex
import signal
import time

import pytest
from processes import ROOT, Job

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
        line = ' '.join(line.split())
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


def test_the_readmes_config_saves_on_ctrl_c_and_goes_on_under_the_same_command(tmp_path):
    _scripts, (_, config), (_, commands), *_ = code_blocks('README.md')
    for name in ('configs', 'tools'):
        (tmp_path / name).symlink_to(ROOT / name)
    (tmp_path / 'mar.py').write_text(config)
    shorter = 'train_cfg.max_epochs=5 train_dataloader.batch_size=4 '
    shorter += 'train_dataloader.num_batch_per_epoch=30 val_dataloader.num_batch_per_epoch=1'
    command = f'{commands.splitlines()[-1]} --cfg-options {shorter}'
    follow(command, f'Epoch(train) [1][30/30]\n{CTRL_C}\nrun the same command', tmp_path)
    output = follow(command, 'Epoch(val) [5]', tmp_path)
    assert 'Epoch(train) [1]' not in output
