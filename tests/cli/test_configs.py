import json
import sys
from pathlib import Path

import pytest
import torch
import yaml
from mmengine.hooks import Hook
from mmengine.registry import DATASETS, HOOKS, MODELS
from toy_runs import (
    ToyData,
    ToyNet,
    loader,
    optim,
    write_config,
)

from mmoptim_ext import load_checkpoint
from mmoptim_ext.cli import main
from mmoptim_ext.cli.config import load_config

SHORT = dict(train_cfg=dict(by_epoch=True, max_epochs=1))


def groups_in(path):
    return load_checkpoint(str(path))['optimizer']['param_groups']


@pytest.mark.parametrize(
    'spelling',
    [
        dict(type='MAROptimWrapperConstructor'),
        dict(constructor=dict(type='MAROptimWrapperConstructor')),
    ],
)
def test_other_spellings_of_the_constructor(tmp_path, spelling):
    wrapper = dict(optimizer=dict(type='AdamW', weight_decay=0.1), **spelling)
    assert main(['train', write_config(tmp_path / 'c.py', optim_wrapper=wrapper, **SHORT)]) == 0
    assert [group['weight_decay'] for group in groups_in(tmp_path / 'run/epoch_1.pth')] == [0, 0.1]


@pytest.mark.parametrize(
    ('overrides', 'message'),
    [
        (dict(model=dict(type='ToyNett')), "Did you mean 'ToyNet'?"),
        (dict(model=dict(type='ToyNet', dropuot=0.1)), "Did you mean 'dropout'?"),
        (dict(model=dict(type='BrokenNet', dropuot=0.1)), "Did you mean 'dropout'?"),
        (dict(model=dict(type='BrokenNet', inner=dict(type='ToyNett'))), "mean 'ToyNet'?"),
        (dict(train_cfg=dict(type='EpochBasedTrainLoop', by_epoch=True)), 'Only one of'),
        (dict(optim_wrapper=dict(optimizer=dict(type='SGD', lr=-1))), 'Invalid learning rate'),
        (dict(optim_wrapper=optim(optimizer=dict(type=None))), 'None'),
        (dict(optim_wrapper=optim('MRA')), "Did you mean 'MAROptimWrapperConstructor'?"),
        (dict(optim_wrapper=optim(optimizer=dict(type='adamw'))), "Did you mean 'AdamW'?"),
        (dict(optim_wrapper=optim(optimizer=dict(type='SGD', momentun=0))), "mean 'momentum'?"),
        (dict(optim_wrapper=optim(layer_decay=0.5)), "Did you mean 'layer_decay_rate'?"),
        (dict(optim_wrapper=optim(wrapper=dict(clip_grads={}))), "Did you mean 'clip_grad'?"),
        (dict(optim_wrapper=optim(wrapper=dict(paramwise_cgf={}))), "mean 'paramwise_cfg'?"),
        (dict(optim_wrapper=optim(wrapper=dict(clip_grad=dict(maxnorm=1)))), "mean 'max_norm'?"),
        (dict(optim_wrapper=dict(optimiser=dict(type='SGD'))), "Did you mean 'optimizer'?"),
        (dict(param_scheduler=dict(type='WarmupAnnealingLR', warm_up=1)), "mean 'warmup'?"),
        (dict(param_scheduler=dict(type='WarmupAnnealingLR', warmup=500)), 'by_epoch=False'),
        (dict(param_scheduler=[dict(type='WarmupAnnealingLR'), dict(type='PolyLR')]), 'both set'),
        (dict(optim_wrapper=optim(wrapper=dict(clip_grad=dict(max_norm=-1)))), 'max_norm must'),
        (
            dict(optim_wrapper=dict(optimizer=dict(type='SGD')), paramwise_cfg=dict(a=1)),
            'Use optim_wrapper.paramwise_cfg',
        ),
        (dict(lr_config=dict(policy='step')), 'Use param_scheduler'),
        (dict(custom_hooks=[dict(type='LrWdAnnealingHook', warmup_iters=0.1)]), 'too few'),
        (dict(param_schedular=[]), "Did you mean 'param_scheduler'?"),
        (dict(train_cfg=dict(by_epoch=True, max_epoch=1)), "Did you mean 'max_epochs'?"),
        (dict(runner_type='FlexRunner'), "Did you mean 'FlexibleRunner'?"),
        (dict(custom_imports=dict(imports=['no_such_module'])), 'no_such_module'),
        (dict(custom_imports=['toy_runs']), 'Write custom_imports as'),
        (dict(strategy=dict(type='DDPStrategy')), "Add runner_type = 'FlexibleRunner'"),
        (dict(val_cfg={}), 'should be either all None'),
        (dict(load_from='absent.pth'), 'absent.pth'),
    ],
)
def test_a_mistake_is_one_message_and_status_2(tmp_path, capsys, overrides, message):
    assert main(['train', write_config(tmp_path / 'c.py', **overrides)]) == 2
    error = capsys.readouterr().err
    assert message in error
    assert len(error.strip().splitlines()) == 1


@pytest.mark.parametrize(
    ('text', 'message'),
    [
        (None, "Did you mean '{}/config.py'?"),
        (b'a = 1\nmodel = dict(\n', 'line 2'),
        (b'a = 1\nmodel = undefined\n', "confg.py:2: NameError: name 'undefined'"),
        (b"_base_ = 'absent.py'\n", 'absent.py'),
        ('model = {}'.encode('utf-16'), 'UTF-8'),
        (b'', 'is empty'),
        (b'a = 1', "no 'model'"),
    ],
)
def test_a_missing_or_broken_file_is_one_message(tmp_path, capsys, text, message):
    (tmp_path / 'config.py').touch()
    if text is not None:
        (tmp_path / 'confg.py').write_bytes(text)
    assert main(['train', str(tmp_path / 'confg.py')]) == 2
    assert message.format(tmp_path) in capsys.readouterr().err


@pytest.mark.parametrize('suffix', ['py', 'yaml', 'json'])
def test_configs_work_as_people_save_them(tmp_path, suffix):
    folder = tmp_path / '実験 é'
    folder.mkdir()
    wrapper = optim(
        'MAR',
        dict(type='AdamW', lr=1e-4, betas=[0.9, 0.95]),
        rules=[dict(match='head', lr_mult=10)],
    )
    data = load_config(write_config(folder / 'clean.py', optim_wrapper=wrapper, **SHORT)).to_dict()
    texts = dict(
        py=('# 学习率\n' + (folder / 'clean.py').read_text(), "_base_ = 'base.py'  # 学习率\n"),
        yaml=('# 学习率\n' + yaml.dump(data).replace('0.0001', '1e-4'), '_base_: base.yaml\n'),
        json=(json.dumps(data, indent=1, ensure_ascii=False), '{"_base_": "base.json"}'),
    )
    for name, text in zip(('base', 'top'), texts[suffix]):
        (folder / f'{name}.{suffix}').write_text(text, encoding='utf-8-sig', newline='\r\n')
    assert main(['train', str(folder / f'top.{suffix}')]) == 0
    assert {group['lr'] for group in groups_in(folder / 'run/epoch_1.pth')} == {1e-4, 1e-3}


def test_numbers_in_quotes_are_numbers(tmp_path):
    optimizer = dict(type='AdamW', lr='0.5', weight_decay='0.1')
    wrapper = optim('Grouped', optimizer, rules=[dict(match='head', lr_mult='2')])
    assert main(['train', write_config(tmp_path / 'c.py', optim_wrapper=wrapper, **SHORT)]) == 0
    assert [group['lr'] for group in groups_in(tmp_path / 'run/epoch_1.pth')] == [0.5, 1]


LAZY = """
from mmengine.hooks import EmptyCacheHook
from mmengine.runner import FlexibleRunner
from torch.optim import AdamW
from mmoptim_ext import MAROptimWrapperConstructor, WarmupAnnealingLR, ZeroShardedOptimizer
runner_type = FlexibleRunner
optimizer = dict(type=ZeroShardedOptimizer, optimizer_type=AdamW, lr=0.1, weight_decay=0.2)
optim_wrapper = dict({}=MAROptimWrapperConstructor, optimizer=optimizer)
param_scheduler = (dict(type=WarmupAnnealingLR, curve='constant'),)
custom_hooks = [dict(type=EmptyCacheHook)]
"""


@pytest.mark.parametrize('key', ['constructor', 'type'])
def test_a_lazy_import_config_passes_classes(tmp_path, key):
    path = Path(write_config(tmp_path / 'c.py', **SHORT))
    path.write_text(path.read_text() + LAZY.format(key))
    assert (
        main(['train', str(path), '--amp', '--cfg-options', 'optim_wrapper.optimizer.lr=0.5']) == 0
    )
    groups = groups_in(tmp_path / 'run/epoch_1.pth')
    assert [(g['lr'], g['weight_decay']) for g in groups] == [(0.5, 0), (0.5, 0.2)]
    assert '"wd_max": 0.2' in next(tmp_path.rglob('scalars.json')).read_text()


FAULTS = dict(
    memory=lambda: torch.empty(2**60, dtype=torch.uint8, device='cpu'),
    value=lambda: int('x'),
    keyword=lambda: torch.nn.Linear(1, 1, bais=True),
)


@MODELS.register_module(force=True)
class BrokenNet(ToyNet):
    def __init__(self, fault=None, inner=None, **kwargs):
        super().__init__(**kwargs)
        self.inner = MODELS.build(inner) if inner else FAULTS[fault]()


@DATASETS.register_module(force=True)
class FaultyData(ToyData):
    def __getitem__(self, index):
        return dict(inputs=None if index % 2 else torch.zeros(1))


@pytest.mark.parametrize('command', ['train', 'explain'])
@pytest.mark.parametrize(
    ('fault', 'error'), [('memory', RuntimeError), ('value', ValueError), ('keyword', TypeError)]
)
def test_a_fault_in_a_model_is_a_crash(tmp_path, command, fault, error):
    path = write_config(tmp_path / 'c.py', model=dict(type='BrokenNet', fault=fault))
    with pytest.raises(error):
        main([command, path])


@HOOKS.register_module(force=True)
class BrokenHook(Hook):
    def before_train(self, runner):
        FAULTS['value']()


def test_a_fault_in_a_hook_is_a_crash(tmp_path):
    with pytest.raises(ValueError, match='invalid literal'):
        main(['train', write_config(tmp_path / 'c.py', custom_hooks=[dict(type='BrokenHook')])])


def test_a_fault_in_the_first_batch_is_a_crash(tmp_path):
    data = loader(shuffle=False) | dict(dataset=dict(type='FaultyData'))
    with pytest.raises(TypeError):
        main(['train', write_config(tmp_path / 'c.py', train_dataloader=data)])


@pytest.mark.parametrize(
    'option', ['a=dict(b=1,c=2)', 'a=dict(b=1)', 'a=[dict(b=1)]', 'a=f(1,2)', 'a=[1,2', 'a']
)
def test_an_option_that_cannot_be_read_is_named(capsys, option):
    with pytest.raises(SystemExit, match='2'):
        main(['train', 'c.py', '--cfg-options', 'fine=1', option])
    error = capsys.readouterr().err
    assert 'a.KEY=VALUE' in error if 'dict' in option else f'cannot read {option!r}' in error


def test_cfg_options_can_name_a_module_to_import(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / 'named_by_a_flag.py').touch()
    (tmp_path / 'c.py').write_text("model = dict(type='ToyNet')")
    load_config(str(tmp_path / 'c.py'), {'custom_imports.imports': ['named_by_a_flag']})
    assert 'named_by_a_flag' in sys.modules
