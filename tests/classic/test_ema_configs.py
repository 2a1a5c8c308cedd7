"""FastEMAHook beside EMAHook, on the hooks and models of shipped configs."""

import copy
from pathlib import Path

import pytest
import torch
from mmengine.config import Config
from mmengine.registry import MODELS
from toy_runs import VALIDATION, ToyNet, by_iteration, make_runner, optim, train

from benchmarks.shipped_configs import import_package
from mmoptim_ext import FastEMAHook, load_checkpoint
from mmoptim_ext.cli import main

mmdet = pytest.importorskip('mmdet')
mmpretrain = pytest.importorskip('mmpretrain')
PLAIN = dict(EMAHook={}, FastEMAHook=dict(debias=False))  # these runs are short


def shipped(package, name):
    return Config.fromfile(Path(package.__file__).parent / '.mim/configs' / name)


def rtmdet():
    from mmdet.testing import demo_mm_inputs

    cfg = shipped(mmdet, 'rtmdet/rtmdet_tiny_8xb32-300e_coco.py')
    cfg.model.backbone.init_cfg = None  # it would download
    for part in (cfg.model.backbone, cfg.model.neck, cfg.model.bbox_head):
        part.norm_cfg = dict(type='BN')  # SyncBN needs a GPU
    return cfg, demo_mm_inputs(2, [[3, 64, 64]] * 2, num_items=[2, 3], use_box_type=True)


def convnext():
    from mmpretrain.structures import DataSample

    cfg = shipped(mmpretrain, 'convnext_v2/convnext-v2-atto_32xb32_in1k.py')
    images = torch.randint(256, (2, 3, 32, 32), generator=torch.Generator().manual_seed(0))
    return cfg, dict(inputs=images, data_samples=[DataSample().set_gt_label(i) for i in (1, 2)])


def assert_same_file(first, second):
    for key in ('state_dict', 'ema_state_dict'):
        both = (dict(load_checkpoint(str(path))[key]) for path in (first, second))
        torch.testing.assert_close(*both, rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize('recipe', [rtmdet, convnext])
def test_changing_one_word_keeps_the_checkpoint(tmp_path, recipe):
    cfg, batch = recipe()
    (hook,) = (hook for hook in cfg.custom_hooks if hook.type == 'EMAHook')
    for name in ('EMAHook', 'FastEMAHook'):
        settings = by_iteration(4) | dict(
            default_scope=cfg.default_scope,
            model=cfg.model,
            optim_wrapper=cfg.optim_wrapper,
            custom_hooks=[dict(hook, type=name, **PLAIN[name])],
            train_dataloader=torch.utils.data.DataLoader(
                range(4), collate_fn=lambda _: copy.deepcopy(batch)
            ),
        )
        runner = make_runner(tmp_path / name, **settings)
        runner.train()
    assert_same_file(tmp_path / 'EMAHook/iter_4.pth', tmp_path / 'FastEMAHook/iter_4.pth')
    saved = load_checkpoint(str(tmp_path / 'FastEMAHook/iter_4.pth'))
    averaged, live = saved['state_dict'], saved['ema_state_dict']
    assert sum(not averaged[key].equal(live[f'module.{key}']) for key in averaged) > 100


@pytest.mark.parametrize(
    ('kind', 'own'),
    [
        ('mmyolo.ExpMomentumEMA', dict(gamma=3)),
        ('mmpose.ExpMomentumEMA', dict(gamma=3)),
        ('mmpretrain.CosineEMA', {}),
    ],
)
def test_other_packages_ema_types(tmp_path, kind, own):
    import_package(kind.partition('.')[0])
    arguments = dict(ema_type=MODELS.get(kind), momentum=0.1, update_buffers=True, **own)
    for name in ('EMAHook', 'FastEMAHook'):
        hooks = [dict(type=name, **arguments, **PLAIN[name])]
        train(tmp_path / name, model=dict(type='NormNet'), custom_hooks=hooks, **by_iteration(8))
    assert_same_file(tmp_path / 'EMAHook/iter_8.pth', tmp_path / 'FastEMAHook/iter_8.pth')


def test_cosine_ema_covers_its_whole_curve_under_accumulation(tmp_path):
    hook = FastEMAHook(MODELS.get('mmpretrain.CosineEMA'), momentum=0.1)
    wrapper = optim(wrapper=dict(accumulative_counts=4))
    runner = make_runner(tmp_path, optim_wrapper=wrapper, **by_iteration(16))
    runner.register_hook(hook)
    runner.train()
    assert [hook.momentum(step) for step in (2, 4)] == pytest.approx([0.05, 0])


@MODELS.register_module(force=True)
class LevitNet(ToyNet):
    """LeViT's attention caches its biases in eval mode."""

    def __init__(self):
        from timm.models.levit import Attention

        super().__init__()
        attention = Attention(3, key_dim=2, num_heads=1, resolution=(1, 2))
        layers = torch.nn.Unflatten(1, (2, 3)), attention, torch.nn.Flatten()
        self.blocks[0] = torch.nn.Sequential(*layers)


def test_levits_cache_does_not_outlive_a_swap(tmp_path):
    same = dict(model=dict(type='LevitNet'), **VALIDATION)
    same['optim_wrapper'] = dict(optimizer=dict(type='Adam', lr=0.05))
    plain = train(tmp_path / 'plain', **same).message_hub.get_scalar('val/toy/loss')
    hooks = [dict(type='FastEMAHook', evaluate_on_origin=True)]
    hub = train(tmp_path / 'ema', custom_hooks=hooks, **same).message_hub
    assert hub.get_scalar('val/toy/loss_origin').current() == plain.current()


class Pets(list):
    metainfo = dict(classes=('cat', 'dog'), palette=[(1, 2, 3), (4, 5, 6)])


def test_an_exported_detector_loads_in_init_detector(tmp_path):
    from mmdet.apis import init_detector

    cfg, batch = rtmdet()
    data = torch.utils.data.DataLoader(Pets('ab'), collate_fn=lambda _: copy.deepcopy(batch))
    own = {key: cfg[key] for key in ('default_scope', 'model', 'optim_wrapper')}
    hooks = [dict(type='SafeResumeHook'), dict(type='FastEMAHook', update_buffers=True)]
    runner = train(
        tmp_path, **by_iteration(2) | own | dict(train_dataloader=data), custom_hooks=hooks
    )
    assert main(['export', str(tmp_path), '-o', str(tmp_path / 'model.pth')]) == 0
    loaded = init_detector(cfg, str(tmp_path / 'model.pth'), palette='random', device='cpu')
    assert loaded.dataset_meta['classes'] == ('cat', 'dog')
    runner.call_hook('before_val_epoch')
    images = torch.rand(1, 3, 64, 64)
    torch.testing.assert_close(loaded(images), runner.model.eval()(images), rtol=0, atol=0)
