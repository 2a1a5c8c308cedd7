"""Which tensors of timm's, mmdet's and mmseg's models get Muon."""

import fnmatch

import pytest
from mmengine import Config

from benchmarks.shipped_configs import build_model, config_folder, in_scope
from mmoptim_ext import GroupedOptimWrapperConstructor, param_groups

timm = pytest.importorskip('timm')
for package in ('mmdet', 'mmseg'):
    pytest.importorskip(package)


def assert_adamw_matrices(model, patterns):
    groups = param_groups(model, 0.1, optimizer='FastMuon')
    hidden = {name for group in groups if group['use_muon'] for name in group['param_names']}
    matrices = {name for name, p in model.named_parameters() if p.ndim > 1 and p.requires_grad}
    matches = [fnmatch.filter(matrices, f'{pattern}*') for pattern in patterns.split()]
    assert all(matches)
    assert hidden == matrices.difference(*matches)


@pytest.mark.parametrize(
    ('name', 'patterns'),
    [
        ('resnet18', 'conv1 fc'),
        ('resnet50', 'conv1 fc'),
        ('swin_tiny_patch4_window7_224', 'patch_embed head *relative_position_bias_table'),
        ('vit_tiny_patch16_224', 'patch_embed cls_token pos_embed head'),
        ('efficientnet_b0', 'conv_stem *conv_dw classifier'),
    ],
)
def test_timm(name, patterns):
    assert_adamw_matrices(timm.create_model(name, pretrained=False), patterns)


@pytest.mark.parametrize('name', ['vit_tiny_patch16_224', 'swin_tiny_patch4_window7_224'])
def test_timms_fused_attention_is_split_in_thirds(name):
    model = timm.create_model(name, pretrained=False)
    cfg = dict(optimizer=dict(type='FastMuon', split_fused=True))
    entries = GroupedOptimWrapperConstructor(cfg).plan(model).entries
    found = {entry.name: entry.options['split'] for entry in entries if 'split' in entry.options}
    assert found == dict.fromkeys(fnmatch.filter(model.state_dict(), '*.qkv.weight'), 3) != {}


CONFIGS = {
    # The stem of these two detectors is frozen.
    'mmdet/retinanet/retinanet_r50_fpn_1x_coco.py': 'bbox_head.retina_cls bbox_head.retina_reg',
    'mmdet/mask_rcnn/mask-rcnn_r50_fpn_1x_coco.py': '*rpn_cls *rpn_reg *fc_cls *fc_reg *_logits',
    'mmseg/pspnet/pspnet_r50-d8_4xb2-40k_cityscapes-512x1024.py': 'backbone.stem.0 *conv_seg',
    'mmseg/segformer/segformer_mit-b0_8xb2-160k_ade20k-512x512.py': (
        'backbone.layers.0.0.projection *ffn.layers.1 *conv_seg'  # layers.1 is depthwise
    ),
}


@pytest.mark.parametrize('path', CONFIGS)
def test_openmmlab(path):
    package, _, name = path.partition('/')
    cfg = Config.fromfile(config_folder(package) / name, import_custom_modules=False)
    with in_scope(package):
        assert_adamw_matrices(build_model(cfg), CONFIGS[path])
