"""Follows docs/other_trainers.md, with the configs that are printed there."""

import importlib.util
import json
import multiprocessing
import os
import pickle
import re
import sys
from unittest import mock

import llm_projects
import processes
import pytest
import torch
from mmengine.config import Config
from mmengine.optim import build_optim_wrapper
from mmengine.registry import MODELS, OPTIM_WRAPPER_CONSTRUCTORS, RUNNERS
from processes import ROOT, free_port
from toy_runs import assert_same_weights, unique_name, weights

from mmoptim_ext import cli, load_checkpoint
from mmoptim_ext.cli.check_resume import command as check_resume
from mmoptim_ext.strategies.deepspeed_step import DeepSpeedEngineOptimWrapper

PAGE = (ROOT / 'docs/other_trainers.md').read_text()
PRINTED = dict(re.findall(r'^```py\n# (\w+\.py)\n(.*?)^```', PAGE, re.DOTALL | re.MULTILINE))
PASTED = 'llm_projects.MAROptimWrapperConstructor'
COMMON = """
from llm_projects import TrainLoop
from mmengine.dataset import default_collate
from mmengine.hooks import CheckpointHook
from mmengine.optim import AmpOptimWrapper, CosineAnnealingLR, LinearLR
from torch.optim import AdamW

train_dataloader = dict(batch_size=4, num_workers=1, collate_fn=dict(type=default_collate))
optim_wrapper = dict(
    type=AmpOptimWrapper,
    optimizer=dict(type=AdamW, lr=0.01, betas=(0.9, 0.95), weight_decay=0.02, fused=False),
    clip_grad=dict(max_norm=1.0, error_if_nonfinite=False),
    accumulative_counts=3,
    loss_scale='dynamic',
    dtype='bfloat16',
)
param_scheduler = [
    dict(type=LinearLR, start_factor=1e-5, by_epoch=False, begin=0, end=3.0),
    dict(type=CosineAnnealingLR, by_epoch=False, begin=3.0, end=15),
]
default_hooks = dict(checkpoint=dict(type=CheckpointHook, by_epoch=False, interval=6))
env_cfg = dict(dist_cfg=dict(backend='gloo'))
randomness = dict(seed=None, deterministic=False)
log_processor = dict(by_epoch=False)
"""
OLD = dict(
    harmon="""
from llm_projects import Collate, FixedBatchMultiSourceSampler, TinyHarmon, two_sources

model = dict(type=TinyHarmon)
train_dataloader.update(
    dataset=dict(type=two_sources),
    sampler=dict(type=FixedBatchMultiSourceSampler, repeat=[1, 2], batch_size=4),
    collate_fn=dict(type=Collate, keys=['inputs', 'target']),
)
optim_wrapper.update(constructor='MAROptimWrapperConstructor')
train_cfg = dict(type=TrainLoop, max_iters=15)
""",
    xtuner="""
from llm_projects import LengthGroupedSampler, SupervisedFinetune, Texts
from peft import LoraConfig
from transformers import AutoModelForCausalLM

model = dict(
    type=SupervisedFinetune,
    llm=dict(type=AutoModelForCausalLM.from_pretrained, pretrained_model_name_or_path='FOLDER/llm'),
    lora=dict(type=LoraConfig, r=2, lora_dropout=0.1, target_modules=['q_proj', 'v_proj']),
    use_activation_checkpointing=False,
)
train_dataloader.update(
    dataset=dict(type=Texts), sampler=dict(type=LengthGroupedSampler, per_device_batch_size=4)
)
train_cfg = dict(type=TrainLoop, max_epochs=3)
""",
)
NEW = dict(harmon='new.py', xtuner='lora.py')
ON_A_CPU = '--cfg-options', 'optim_wrapper.type=mmoptim_ext.AutocastOptimWrapper'


def sigterm(iteration):
    return f'custom_hooks = [dict(type="Sends", at={iteration - 1})]'


class Project:
    def __init__(self, name, folder):
        files = PRINTED | {'old.py': COMMON + OLD[name]}
        new = files['new.py']
        files['new.py'] = new.replace('src.runners.custom_runner', 'llm_projects')
        if name == 'xtuner':  # with the edits that the page asks for
            pytest.importorskip('peft')
            llm_projects.tiny_llm().save_pretrained(folder / 'llm')
            files['new.py'] = re.sub('.*# Harmon only', '', new).replace('.MAR', '.Grouped')
            files['zero.py'] = files['zero.py'].replace('.new', '.lora')
            files['zero.py'] += "runner_type = 'FlexibleRunner'"
        self.name, self.folder = name, folder
        for file, text in files.items():
            (folder / file).write_text(text.replace('FOLDER', str(folder)))

    def config(self, file, *lines):
        """Return a config that is `file` with some more lines."""
        path = self.folder / f'{unique_name()}.py'
        path.write_text('\n'.join([(self.folder / file).read_text(), *lines]))
        return str(path)

    def train(self, run, file, *lines, flags=ON_A_CPU):
        """Call the train script as a new process would, and return its log."""
        config = self.config(file, f'experiment_name = {unique_name()!r}', *lines)
        words = ['train.py', config, '--work-dir', str(self.folder / run), *map(str, flags)]
        with (
            mock.patch.object(sys, 'argv', words),
            mock.patch.dict('os.environ'),
            mock.patch.dict(RUNNERS.module_dict),
            mock.patch.dict(OPTIM_WRAPPER_CONSTRUCTORS.module_dict) as registered,
            mock.patch('mmengine.runner.loops.time'),  # it sleeps for 2 s after each pass
        ):
            if self.name == 'harmon':  # its script registers the pasted class first
                del registered['MAROptimWrapperConstructor']
            getattr(llm_projects, f'train_as_{self.name}')()
        return ''.join(path.read_text() for path in (self.folder / run).glob('*/*.log'))

    def stop(self, run, file, *lines, at):
        with pytest.raises(SystemExit, match='143'):
            self.train(run, file, *lines, sigterm(at))

    def assert_same_end(self, first, second):
        assert_same_weights(*(self.folder / run / 'iter_15.pth' for run in (first, second)))


@pytest.fixture
def harmon(tmp_path):
    return Project('harmon', tmp_path)


@pytest.fixture
def xtuner(tmp_path, monkeypatch):
    # xtuner asks this of every device, and torch's CPU module lacks it.
    monkeypatch.setattr(torch.cpu, 'is_bf16_supported', lambda: True, raising=False)
    return Project('xtuner', tmp_path)


@pytest.fixture(params=['harmon', 'xtuner'])
def project(request):
    return request.getfixturevalue(request.param)


def test_the_pasted_constructor_is_compared_with_ours(harmon, capsys):
    old = harmon.config('old.py', f'optim_wrapper.update(constructor={PASTED!r})')
    assert cli.main(['explain', old, '--diff', harmon.config('new.py')]) == 0
    assert llm_projects.MAROptimWrapperConstructor.__module__ in capsys.readouterr().out
    other = harmon.config(
        'new.py', 'optim_wrapper.update(paramwise_cfg=dict(no_decay_names=["head.weight"]))'
    )
    assert cli.main(['explain', old, '--diff', other]) == 1


def test_a_run_of_the_pasted_constructor_is_repeated_and_taken_over(harmon):
    unclipped = 'optim_wrapper.update(clip_grad=None)'  # the norm is summed in another order
    harmon.train('old', 'old.py', unclipped, 'randomness.update(seed=0)')
    harmon.train('new', 'new.py', unclipped)
    harmon.assert_same_end('new', 'old')
    start = f'load_from = {str(harmon.folder / "old/iter_6.pth")!r}'
    harmon.train('switched', 'new.py', unclipped, start)
    harmon.assert_same_end('switched', 'old')


def test_a_stopped_run_resumes_exactly(project, capsys):
    file = NEW[project.name]
    lines = ['model.update(dropout=0.2)'] if project.name == 'harmon' else []
    project.train('whole', file, *lines)
    for at in (4, 8):  # both are inside an update; the second is in xtuner's second epoch
        project.stop('parts', file, *lines, at=at)
    log = project.train('parts', file, *lines)
    project.assert_same_end('parts', 'whole')
    assert re.findall(r'resumed epoch: \d+, iter: (\d+)', log) in (['4', '8'], ['8', '4'])
    assert 'not exact' not in log
    assert 'Reading up to the checkpoint' not in capsys.readouterr().out


def test_a_config_with_no_seed_resumes_with_the_checkpoints(project):
    file, unseeded = NEW[project.name], 'randomness.update(seed=None)'
    project.train('whole', file, unseeded)
    start = f'load_from = {str(project.folder / "whole/iter_6.pth")!r}'
    project.train('resumed', file, unseeded, start)
    project.assert_same_end('resumed', 'whole')


@pytest.mark.skipif(torch.__version__ < '2.6', reason='torch.load allowed any code before')
def test_the_scripts_own_resume_flag_fails(harmon):
    harmon.stop('run', 'new.py', at=1)
    latest = (harmon.folder / 'run/last_checkpoint').read_text()
    with pytest.raises(pickle.UnpicklingError, match='Weights only load failed'):
        harmon.train('run', 'new.py', flags=['--resume', latest])


def test_our_commands_take_harmons_config(harmon, capfd, monkeypatch):
    monkeypatch.setattr(check_resume, 'PROCESSES', processes._server())
    new = harmon.config('new.py')
    assert cli.main(['train', new, '--work-dir', str(harmon.folder / 'ours'), *ON_A_CPU]) == 0
    harmon.train('theirs', 'new.py')
    harmon.assert_same_end('ours', 'theirs')
    assert cli.main(['check-resume', new, '--iters', '8', *ON_A_CPU]) == 0
    capfd.readouterr()
    assert cli.main(['find-lr', new, '--steps', '10', '--stop', '0.01', '--json', *ON_A_CPU]) == 0
    assert len(json.loads(capfd.readouterr().out)['loss']) == 10


@pytest.mark.parametrize('command', ['train', 'find-lr', 'check-resume'])
def test_a_config_that_needs_its_scripts_runner_is_refused(harmon, command, capsys):
    assert cli.main([command, harmon.config('old.py')]) == 2
    assert 'the collate_fn Collate. If your train script has its own' in capsys.readouterr().err


def lr_factors(groups):
    return {name.split('.')[-3]: g['lr_scale'] for g in groups for name in g['param_names']}


def test_only_the_adapters_are_trained_and_b_has_its_factor(xtuner):
    xtuner.train('run', 'lora.py')
    path = xtuner.folder / 'run/iter_6.pth'
    groups = load_checkpoint(str(path))['optimizer']['param_groups']
    assert lr_factors(groups) == dict(lora_A=1, lora_B=16)
    assert groups[1]['lr'] == pytest.approx(16 * groups[0]['lr'])
    assert sum(len(group['params']) for group in groups) == len(weights(path)) == 4


def test_explain_shows_the_adapters_factor_as_the_only_change(xtuner, capsys):
    assert cli.main(['explain', xtuner.config('old.py'), '--diff', xtuner.config('lora.py')]) == 1
    shown = capsys.readouterr().out
    assert '0.01 -> 0.16' in shown
    assert 'lora_A' not in shown


def test_the_deepspeed_config_keeps_the_runner_the_groups_and_the_update(harmon):
    cfg = Config.fromfile(harmon.config('zero.py'))
    assert RUNNERS.get(cfg.runner_type) is llm_projects.CustomRunner
    # This is what makes the scripts' `--deepspeed` leave a config as it is.
    assert cfg.optim_wrapper.type == 'DeepSpeedOptimWrapper'
    cfg.optim_wrapper.type = DeepSpeedEngineOptimWrapper  # as the strategy does
    wrapper = build_optim_wrapper(MODELS.build(cfg.model), cfg.optim_wrapper)
    assert wrapper.engine_config() == dict(gradient_accumulation_steps=3, gradient_clipping=1.0)
    assert [group['weight_decay'] for group in wrapper.optimizer.param_groups] == [0, 0.02]


def as_one_rank(project, run, *lines):
    """Return the exit status. MMEngine starts DeepSpeed once in a process."""

    def train():
        os.environ.update(MASTER_ADDR='127.0.0.1', MASTER_PORT=free_port(), GLOO_SOCKET_IFNAME='lo')
        os.environ.update(RANK='0', LOCAL_RANK='0', WORLD_SIZE='1')
        torch.distributed.init_process_group('gloo')
        project.train(run, 'zero.py', *lines, flags=['--launcher', 'pytorch'])

    process = multiprocessing.get_context('fork').Process(target=train)
    process.start()
    process.join(600)
    process.kill()
    return process.exitcode


@pytest.mark.skipif(not importlib.util.find_spec('deepspeed'), reason='needs deepspeed')
def test_a_stopped_run_resumes_exactly_under_deepspeed(xtuner):
    assert as_one_rank(xtuner, 'whole') == 0
    assert as_one_rank(xtuner, 'parts', sigterm(8)) == 143
    assert as_one_rank(xtuner, 'parts') == 0
    xtuner.assert_same_end('parts', 'whole')
    path = xtuner.folder / 'parts/iter_15.pth'
    groups = load_checkpoint(str(path))['optimizer']['param_groups']
    assert lr_factors(groups) == dict(lora_A=1, lora_B=16)
    assert all(tensor.any() for tensor in weights(path).values())  # B starts at zero
