"""Layer decay on timm's and torchvision's models, with timm's own grouping as the oracle."""

import re
from unittest import mock

import pytest
import torch
from torch import nn

from mmoptim_ext import param_groups

timm = pytest.importorskip('timm')
timm_optim = pytest.importorskip('timm.optim')
torchvision = pytest.importorskip('torchvision')

_NAMES = """
beit_base_patch16_224 cait_xxs24_224 coat_lite_tiny convit_tiny convmixer_768_32 convnext_tiny
crossvit_tiny_240 cspresnet50 davit_tiny deit_tiny_distilled_patch16_224 densenet121 dla34 dpn68
edgenext_small efficientformer_l1 efficientnet_b0 eva02_tiny_patch14_224 fastvit_t8
focalnet_tiny_srf gcvit_tiny ghostnet_100 hiera_tiny_224 inception_next_tiny levit_128s
maxvit_tiny_rw_224 mixer_s16_224 mobilenetv3_small_100 mvitv2_tiny nest_tiny nf_resnet26
tresnet_m pvt_v2_b0 repvgg_b0 resnet50 resnetv2_50 rexnet_100 swin_tiny_patch4_window7_224
twins_svt_small vgg11 vit_small_patch14_reg4_dinov2 xcit_nano_12_p16_224
"""
ARCHITECTURES = _NAMES.split()


def build(create, *args, **kwargs):
    linspace = torch.linspace  # models read their drop-path rates out of it

    def on_cpu(*args, **kwargs):
        return linspace(*args, **{**kwargs, 'device': 'cpu'})

    with mock.patch('torch.linspace', on_cpu), torch.device('meta'):
        return create(*args, **kwargs)


def by_name(model, groups, key):
    names = {id(param): name for name, param in model.named_parameters()}
    return {names[id(param)]: group[key] for group in groups for param in group['params']}


def ours(model, key='lr', **cfg):
    cfg = dict(layer_decay_rate=0.5, strict=True, **cfg)
    return by_name(
        model, param_groups(model, 1.0, 0.1, 'LayerDecayOptimWrapperConstructor', **cfg), key
    )


def timms(model, key='lr_scale', **options):
    skip = model.no_weight_decay() if hasattr(model, 'no_weight_decay') else ()
    groups = timm_optim.param_groups_layer_decay(model, 0.1, skip, layer_decay=0.5, **options)
    return by_name(model, groups, key)


def test_the_architectures_are_of_different_families():
    assert len({timm.models.model_entrypoint(name).__module__ for name in ARCHITECTURES}) == 41


@pytest.mark.parametrize('name', ARCHITECTURES)
def test_lr_and_decay_equal_timms_alone_and_under_any_attribute(name):
    model = build(timm.create_model, name)
    if set(timms(model).values()) == {1}:  # as for LeViT in timm 1.0.29, whose patterns are stale
        with pytest.raises(ValueError, match='leaves every lr factor at 1'):
            ours(model)
        return
    assert ours(model) == timms(model)
    # timm asks only the model for no_weight_decay(), so it misses what attention layers list.
    decays = {
        n: 0 if n.endswith('temperature') else v for n, v in timms(model, 'weight_decay').items()
    }
    assert ours(model, 'weight_decay') == decays
    nested = nn.ModuleDict(dict(net=nn.ModuleDict(dict(trunk=model)), head=nn.PReLU()))
    assert ours(nested) == {'head.weight': 1} | {
        f'net.trunk.{n}': v for n, v in timms(model).items()
    }


def test_min_lr_scale_equals_timms_min_scale():
    model = build(timm.create_model, 'vit_tiny_patch16_224')
    assert ours(model, min_lr_scale=0.1) == timms(model, min_scale=0.1)


def test_a_features_only_backbone_is_read_by_its_structure():
    lrs = ours(build(timm.create_model, 'convnext_atto', features_only=True))
    names = ['stem_0.bias', 'stages_0.blocks.0.gamma', 'stages_3.downsample.1.bias']
    assert [lrs[name] for name in names] == [0.5**13, 0.5**12, 0.5**2]


@pytest.mark.parametrize(
    ('library', 'name', 'block', 'stem'),
    [
        ('timm', 'vit_small_patch14_reg4_dinov2', r'blocks\.(\d+)', '_token|_embed'),
        ('timm', 'vit_tiny_r_s16_p8_224', r'^blocks\.(\d+)', '_token|_embed'),
        ('torchvision', 'vit_b_32', r'encoder_layer_(\d+)', 'class_token|conv_proj|pos_emb'),
    ],
)
def test_the_blocks_map_gives_the_usual_formula(library, name, block, stem):
    def exponent(name):
        found = re.search(block, name)
        return 12 - int(found[1]) if found else 13 * bool(re.search(stem, name))

    model = build(timm.create_model if library == 'timm' else torchvision.models.get_model, name)
    expected = {name: 0.5 ** exponent(name) for name, _ in model.named_parameters()}
    assert ours(model, layer_map='blocks') == expected


@pytest.mark.parametrize(
    ('name', 'depth'),
    [
        ('convmixer_768_32', 32),
        ('davit_tiny', 6),
        ('densenet121', 58),
        ('efficientnet_b0', 16),
        ('focalnet_tiny_srf', 12),
        ('maxvit_tiny_rw_224', 11),
        ('mixer_s16_224', 8),
        ('pit_ti_224', 12),
        ('poolformer_s12', 12),
        ('pvt_v2_b0', 8),
        ('regnetx_002', 13),
        ('rexnet_100', 16),
        ('swin_tiny_patch4_window7_224', 12),
        ('visformer_tiny', 15),
    ],
)
def test_the_blocks_map_rises_in_the_order_that_modules_run(name, depth):
    model = build(timm.create_model, name).eval()
    lrs, seen = ours(model, layer_map='blocks'), []
    for path, module in model.named_modules():
        if isinstance(module, nn.Linear | nn.Conv2d | nn.LayerNorm | nn.BatchNorm2d):
            module.register_forward_pre_hook(lambda *_, p=path: seen.append(lrs[f'{p}.weight']))
    with torch.no_grad():
        model(torch.empty(1, 3, 224, 224, device='meta'))
    assert seen == sorted(seen)
    assert set(seen) == {0.5**exponent for exponent in range(depth + 2)}


def timm_convnext_place(name):
    found = re.match(r'stages\.(\d)\.(?:blocks\.(\d+))?', name)
    return (int(found[1]), int(found[2] or 0)) if found else name.startswith('stem')


def torchvision_convnext_place(name):
    found = re.match(r'features\.([1-7])\.(\d+)', name)
    if not found:
        return name.startswith('features')
    stage, holds_blocks = divmod(int(found[1]), 2)
    return stage, int(found[2]) * holds_blocks


@pytest.mark.parametrize(('name', 'layers'), [('convnext_tiny', 6), ('convnext_small', 12)])
@pytest.mark.parametrize(
    ('create', 'place'),
    [
        (timm.create_model, timm_convnext_place),
        (torchvision.models.get_model, torchvision_convnext_place),
    ],
)
def test_the_convnext_map(create, place, name, layers):
    def layer(where):
        if isinstance(where, bool):
            return 0 if where else layers + 1
        return [1, 2, 3 + where[1] // 3, layers][where[0]]

    model = build(create, name)
    expected = {n: 0.5 ** (layers + 1 - layer(place(n))) for n, _ in model.named_parameters()}
    assert ours(model, layer_map='convnext') == expected


@pytest.mark.parametrize('create', [timm.create_model, torchvision.models.get_model])
@pytest.mark.parametrize(
    ('name', 'k2', 'k3', 'n2', 'layers'),
    [('resnet18', 2, 3, 1, 4), ('resnet50', 2, 3, 2, 6), ('resnet152', 4, 4, 2, 13)],
)
def test_the_resnet_map(create, name, k2, k3, n2, layers):
    def layer(name):
        if found := re.match(r'layer(\d)\.(\d+)', name):
            block = int(found[2])
            return [1, 2 + block // k2, 2 + n2 + block // k3, layers][int(found[1]) - 1]
        return layers + 1 if name.startswith('fc') else 0

    model = build(create, name)
    expected = {n: 0.5 ** (layers + 1 - layer(n)) for n, _ in model.named_parameters()}
    assert ours(model, layer_map='resnet') == expected
