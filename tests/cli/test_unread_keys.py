"""A key with no effect is named, with the spelling that works."""

import pytest
import yaml
from toy_runs import Messages, by_iteration, config, loader, optim, write_config

from mmoptim_ext import load_checkpoint
from mmoptim_ext.cli import main
from mmoptim_ext.cli.config import load_config
from mmoptim_ext.cli.keys import unread_keys

SHORT = dict(train_cfg=dict(by_epoch=True, max_epochs=1))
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
        ('max_epochs = 8', 'train_cfg.max_epochs'),
        ("resume_from = 'a.pth'", '--resume PATH'),
        ('auto_resume = True', 'resume=True'),
        ('optimizer_config = dict(grad_clip=dict(max_norm=1))', 'optim_wrapper.clip_grad'),
        ('checkpoint_config = dict(interval=2)', 'default_hooks.checkpoint'),
    ],
)
def test_a_dead_key_is_named_and_a_variable_is_not(tmp_path, text, spelling):
    (tmp_path / 'base.py').write_text(BASE)
    (tmp_path / 'c.py').write_text(f"_base_ = 'base.py'\n{text}")
    found = list(unread_keys(load_config(str(tmp_path / 'c.py'))))
    assert [spelling in warning for warning in found] == ([True] if spelling else [])


def test_a_lazy_import_config_is_told_of_its_custom_imports(tmp_path):
    (tmp_path / 'c.py').write_text(
        f"from torch import nn\ncustom_imports = dict(imports='absent'){BASE}"
    )
    assert 'ignores custom_imports' in next(unread_keys(load_config(str(tmp_path / 'c.py'))))


def test_an_override_with_no_effect_is_named_and_the_advice_works(tmp_path, capsys):
    path = write_config(tmp_path / 'c.py', optim_wrapper=optim('Grouped'), **SHORT)
    assert main(['explain', path, '--strict', '--cfg-options', 'resume_from=a.pth']) == 1
    assert '--resume PATH' in capsys.readouterr().out
    for key, lr in ('optimizer.lr', 0.01), ('optim_wrapper.optimizer.lr', 0.0025):
        with Messages() as messages:
            assert main(['train', path, '--cfg-options', f'{key}=0.0025']) == 0
        assert ('Use optim_wrapper.optimizer.lr.' in messages.text) == (lr == 0.01)
        saved = load_checkpoint(str(tmp_path / 'run/epoch_1.pth'))
        assert saved['optimizer']['param_groups'][0]['lr'] == lr


@pytest.mark.parametrize(
    ('scheduler', 'warning'),
    [
        (dict(type='StepLR', step_size=1), 'Give it by_epoch=False'),
        (dict(type='StepLR', step_size=1, by_epoch=False), None),
        (dict(type='OneCycleLR', eta_max=0.01, by_epoch=False), 'the lr factors do not apply'),
    ],
)
def test_train_warns_of_a_scheduler_that_misleads(tmp_path, capsys, scheduler, warning):
    path = write_config(tmp_path / 'c.py', param_scheduler=scheduler, **by_iteration(8))
    assert main(['train', path]) == 0
    lines = [
        line for line in capsys.readouterr().out.splitlines() if 'WARNING' in line and 'LR' in line
    ]
    assert [warning in line for line in lines] == ([True] if warning else [])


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
