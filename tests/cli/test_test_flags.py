"""The flags of `mmoptim test`."""

from pathlib import Path

import pytest
import torch
from mmengine import load
from mmengine.hooks import Hook
from mmengine.model import BaseTTAModel
from mmengine.registry import DATASETS, HOOKS, MODELS
from toy_runs import ToyData, ToyNet, loader, write_config

from mmoptim_ext.cli import main


@DATASETS.register_module(force=True)
class ScaledData(ToyData):
    def __init__(self, pipeline=()):
        super().__init__()
        self.scales = pipeline

    def __getitem__(self, index):
        item = super().__getitem__(index)
        if not self.scales:
            return item
        return {key: [value * scale for scale in self.scales] for key, value in item.items()}


@MODELS.register_module(force=True)
class MeanOfViews(BaseTTAModel):
    def merge_preds(self, samples):
        return [{'error': sum(view['error'] for view in views) / len(views)} for views in samples]


@HOOKS.register_module(force=True)
class DrawingHook(Hook):
    def __init__(self, draw=False, test_out_dir=None):
        self.folder = draw and test_out_dir

    def after_test(self, runner):
        Path(self.folder).mkdir()


class Bare(str):
    """Is written into a config without quotes."""

    __repr__ = str.__str__


@pytest.fixture
def command(tmp_path):
    model = ToyNet()
    torch.nn.init.constant_(model.head.bias, 3)
    torch.save(dict(state_dict=model.state_dict()), tmp_path / 'weights.pth')

    def command(*flags, **overrides):
        data = loader(shuffle=False) | dict(dataset=dict(type='ScaledData'))
        testing = dict(test_dataloader=data, test_cfg={}, test_evaluator=dict(type='ToyError'))
        path = write_config(tmp_path / 'c.py', **testing | overrides)
        return main(['test', path, str(tmp_path / 'weights.pth'), *map(str, flags)])

    command.model = model
    return command


@pytest.mark.parametrize('runner_type', ['Runner', 'FlexibleRunner'])
@pytest.mark.parametrize('scales', [[1], [1, 2]])
def test_out_holds_the_predictions_with_or_without_tta(command, tmp_path, scales, runner_type):
    keys = dict(tta_model=dict(type='MeanOfViews'), tta_pipeline=scales, runner_type=runner_type)
    assert command('--out', tmp_path / 'new/out.pkl', *['--tta'][: len(scales) - 1], **keys) == 0
    x = ToyData().inputs
    views = [[p['error'] for p in command.model(x * s, x.sum(1) * s, 'predict')] for s in scales]
    found = [prediction['error'] for prediction in load(tmp_path / 'new/out.pkl')]
    assert found == pytest.approx(torch.tensor(views).mean(0).tolist(), rel=1e-4)


def test_the_flags_work_on_a_lazy_import_config(command, tmp_path):
    tta = dict(tta_model=dict(type=Bare('MeanOfViews')), tta_pipeline=[1, 2])
    hooks = dict(visualization=dict(type=Bare('DrawingHook')))
    imports = Bare(f'None\nfrom {__name__} import DrawingHook, MeanOfViews')
    flags = '--tta', '--show-dir', tmp_path / 'drawn'
    assert command(*flags, custom_imports=imports, default_hooks=hooks, **tta) == 0
    assert (tmp_path / 'drawn').is_dir()


def test_show_dir_switches_the_configs_hook_on(command, tmp_path):
    hooks = dict(visualization=dict(type='DrawingHook'))
    assert command('--show-dir', tmp_path / 'drawn', default_hooks=hooks) == 0
    assert (tmp_path / 'drawn').is_dir()


@pytest.mark.parametrize(
    'flags', ['--show', '--tta', '--show-dir a', '--out a.json', '--wait-time 2']
)
def test_the_rest_points_to_the_packages_script(command, capsys, flags):
    assert command(*flags.split()) == 2
    assert 'own tools/test.py' in capsys.readouterr().err


@pytest.mark.parametrize('hook', [None, 'EMAHook', 'FastEMAHook'])
@pytest.mark.parametrize(('flags', 'bias'), [('', 3), ('--weights ema', 3), ('--weights live', 0)])
def test_weights_chooses_the_average_or_the_live_ones(command, tmp_path, hook, flags, bias):
    averaged = command.model.state_dict()
    live = {f'module.{key}': value for key, value in averaged.items()}
    live |= {'steps': torch.tensor(9), 'module.head.bias': torch.zeros(1)}
    torch.save(dict(state_dict=averaged, ema_state_dict=live), tmp_path / 'weights.pth')
    hooks = [dict(type=hook)] if hook else []
    assert command('--out', tmp_path / 'out.pkl', *flags.split(), custom_hooks=hooks) == 0
    torch.nn.init.constant_(command.model.head.bias, bias)
    x = ToyData().inputs
    expected = [prediction['error'] for prediction in command.model(x, x.sum(1), 'predict')]
    found = [prediction['error'] for prediction in load(tmp_path / 'out.pkl')]
    assert found == pytest.approx(expected, rel=1e-4, abs=1e-6)


def test_a_checkpoint_without_an_average_has_only_live_weights(command, capsys):
    assert command('--weights', 'live') == 0
    assert command('--weights', 'ema') == 2
    assert 'has no ema weights' in capsys.readouterr().err
