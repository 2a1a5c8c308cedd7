"""A key with no effect is refused, with the spelling that works."""

import contextlib

import pytest
import yaml
from toy_runs import config, loader, optim

from mmoptim_ext import ConfigError
from mmoptim_ext.cli import main
from mmoptim_ext.cli.config import load_config
from mmoptim_ext.cli.keys import unread_keys

BASE = """
model = dict(type='ToyNet')
optimizer = dict(type='SGD', lr=0.1)
max_epochs = 4
optim_wrapper = dict(optimizer=optimizer)
train_cfg = dict(by_epoch=True, max_epochs=max_epochs + 1)
"""


@pytest.mark.parametrize(
    ('text', 'spelling'),
    [
        ('', None),
        ("optim_wrapper = dict(optimizer=dict(lr=1))  # the base's variable is left over", None),
        ('resume_from = None\nown = dict(optimizer=1)', None),
        ('seed = 3\nrandomness = dict(seed=seed + 1)', None),
        ('optimizer = dict(lr=1)  # a new optimizer', 'optim_wrapper.optimizer'),
        ('optimizer_config = dict(grad_clip=None)', None),
        ('max_epochs = 8', 'train_cfg.max_epochs'),
        ("resume_from = 'a.pth'", '--resume PATH'),
        ('auto_resume = True', 'resume=True'),
        ('optimizer_config = dict(grad_clip=dict(max_norm=1))', 'optim_wrapper.clip_grad'),
        ('checkpoint_config = dict(interval=2)', 'default_hooks.checkpoint'),
    ],
)
def test_a_dead_key_is_refused_and_a_variable_is_not(tmp_path, text, spelling):
    (tmp_path / 'base.py').write_text(BASE)
    (tmp_path / 'c.py').write_text(f"_base_ = 'base.py'\n{text}")
    path = str(tmp_path / 'c.py')
    found = unread_keys(load_config(path, for_training=False))
    assert [spelling in warning for warning in found] == ([True] if spelling else [])
    with pytest.raises(ConfigError, match=spelling) if spelling else contextlib.nullcontext():
        load_config(path)


def test_left_overs_that_change_nothing_are_not_refused(tmp_path):
    (tmp_path / 'base.py').write_text(f'{BASE}\nfp16 = dict(loss_scale=8)')
    options = {'train_cfg.max_epochs': 2, 'optim_wrapper.optimizer.lr': 1}
    load_config(str(tmp_path / 'base.py'), options).dump(tmp_path / 'dump.py')
    assert load_config(str(tmp_path / 'dump.py')).train_cfg.max_epochs == 2


@pytest.mark.parametrize('name', ['tta', 'vqa', 'vae', 'text', 'eval'])
def test_a_variable_with_a_word_of_its_own_is_no_misspelling(tmp_path, name):
    (tmp_path / 'c.py').write_text(f'{BASE}\n{name}_dataloader = dict(batch_size=1)')
    assert f'{name}_dataloader' in load_config(str(tmp_path / 'c.py'))


@pytest.mark.parametrize(
    ('option', 'message'),
    [
        ('optimizer.lr', 'Use optim_wrapper.optimizer.lr.'),
        ('resume_from', '--resume PATH'),
        ('lr', 'no effect'),
        ('width', 'no effect'),
        ('read_by_a_hook', None),
        ('unset', None),
        ('off', None),
    ],
)
def test_an_override_with_no_effect_is_refused(tmp_path, option, message):
    own = 'read_by_a_hook = 77\nunset = None\noff = False\nresume = False'
    (tmp_path / 'c.py').write_text(f'{BASE}\n{own}\nwidth = 3\nmodel.update(w=width)')
    with pytest.raises(ConfigError, match=message) if message else contextlib.nullcontext():
        assert load_config(str(tmp_path / 'c.py'), {option: 5})[option] == 5


def test_a_lazy_import_config_gets_its_custom_imports(tmp_path):
    (tmp_path / 'c.py').write_text(
        f"from torch import nn\ncustom_imports = dict(imports='absent'){BASE}"
    )
    with pytest.raises(ConfigError, match='Failed to import'):
        load_config(str(tmp_path / 'c.py'))


def test_yaml_keeps_quoted_text_and_reads_bare_numbers(tmp_path):
    path = tmp_path / 'c.yaml'
    path.write_text(
        "work_dir: '1e-4'\nmodel: {eps: 1e-6, name: '1e3'}\n"
        "optim_wrapper: {optimizer: {lr: '1e-4'}}"
    )
    assert load_config(str(path)).to_dict() == dict(
        work_dir='1e-4',
        model=dict(eps=1e-6, name='1e3'),
        optim_wrapper=dict(optimizer=dict(lr=1e-4)),
    )
    assert yaml.load('1e-4', yaml.Loader) == '1e-4'


def test_yaml_reads_a_quoted_number_for_a_model_or_a_hook(tmp_path):
    path = tmp_path / 'c.yaml'
    path.write_text(
        "model: {eps: '1e-6', name: 1e-6}\ntrain_cfg: {max_iters: '1e3'}\n"
        "custom_hooks: [{momentum: '2e-4', out_dir: '2e-4'}]"
    )
    assert load_config(str(path)).to_dict() == dict(
        model=dict(eps=1e-6, name=1e-6),
        train_cfg=dict(max_iters=1000),
        custom_hooks=[dict(momentum=2e-4, out_dir='2e-4')],
    )


@pytest.mark.parametrize(
    ('overrides', 'message'),
    [
        (dict(train_dataloader=loader('8')), 'train_dataloader.batch_size must be a number'),
        (dict(default_hooks=dict(checkpoint=dict(interval='1'))), 'checkpoint.interval must be'),
        (dict(model=dict(type='ToyNet', dropout='0.5')), "ToyNet's dropout is the text '0.5'"),
        (dict(optim_wrapper=dict(optimizer=dict(type='SGD', lr='0.5'))), "SGD's lr is the text"),
        (dict(work_dir=1e-4), 'work_dir must be text'),
        (dict(optim_wrapper=optim(wrapper=dict(grad_clip={}))), 'Use optim_wrapper.clip_grad'),
    ],
)
def test_a_value_of_the_wrong_kind_is_named(tmp_path, capsys, overrides, message):
    path = tmp_path / 'c.yaml'
    path.write_text(yaml.dump(config(tmp_path).to_dict() | overrides))
    assert main(['train', str(path)]) == 2
    assert message in capsys.readouterr().err
