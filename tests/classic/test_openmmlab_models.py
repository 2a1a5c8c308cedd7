"""Shipped configs and models of OpenMMLab's packages, with their own code as the oracle."""

import re
from pathlib import Path

import pytest
from mmengine import Config

from benchmarks.shipped_configs import build_model, config_folder, differences, in_scope, translate
from mmoptim_ext import param_groups

for package in ('mmpretrain', 'mmdet', 'mmseg'):
    pytest.importorskip(package)

SAMPLE = """
mmpretrain/swin_transformer/swin-tiny_16xb64_in1k.py
mmpretrain/convnext/convnext-tiny_32xb128_in1k.py
mmpretrain/byol/byol_resnet50_16xb256-coslr-200e_in1k.py
mmpretrain/simsiam/simsiam_resnet50_8xb32-coslr-100e_in1k.py
mmpretrain/mae/mae_vit-base-p16_8xb512-amp-coslr-300e_in1k.py
mmpretrain/mae/benchmarks/vit-base-p16_8xb128-coslr-100e_in1k.py
mmpretrain/spark/benchmarks/resnet50_8xb256-coslr-300e_in1k.py
mmdet/deformable_detr/deformable-detr_r50_16xb2-50e_coco.py
mmdet/fcos/fcos_r50-dcn-caffe_fpn_gn-head-center-normbbox-centeronreg-giou_1x_coco.py
mmdet/rtmdet/rtmdet_tiny_8xb32-300e_coco.py
mmdet/convnext/mask-rcnn_convnext-t-p4-w7_fpn_amp-ms-crop-3x_coco.py
mmseg/segformer/segformer_mit-b0_8xb2-160k_ade20k-512x512.py
mmseg/mask2former/mask2former_swin-t_8xb2-160k_ade20k-512x512.py
mmseg/convnext/convnext-tiny_upernet_8xb2-amp-160k_ade20k-512x512.py
mmseg/beit/beit-base_upernet_8xb2-160k_ade20k-640x640.py
mmseg/mae/mae-base_upernet_8xb2-amp-160k_ade20k-512x512.py
mmpose/body_2d_keypoint/rtmo/coco/rtmo-s_8xb32-600e_coco-640x640.py
mmpose/body_2d_keypoint/topdown_heatmap/coco/td-hm_ViTPose-small_8xb64-210e_coco-256x192.py
mmyolo/yolov5/yolov5_n-v61_syncbn_fast_8xb16-300e_coco.py
mmyolo/yolov7/yolov7_tiny_syncbn_fast_8x16b-300e_coco.py
"""


def load(path):
    package, _, name = path.partition('/')
    return package, Config.fromfile(config_folder(package) / name, import_custom_modules=False)


@pytest.mark.parametrize('path', SAMPLE.split())
def test_a_shipped_config_keeps_its_values_under_our_constructor(path):
    package, cfg = load(path)
    assert cfg.optim_wrapper.get('paramwise_cfg') or cfg.optim_wrapper.constructor
    with in_scope(package):
        assert differences(build_model(cfg), cfg.optim_wrapper, translate(cfg.optim_wrapper)) == []


@pytest.mark.parametrize(
    ('recipe', 'path'),
    [
        (
            'TSM',
            'mmaction/recognition/tsm/tsm_imagenet-pretrained-r50_8xb16-1x1x8-50e_kinetics400-rgb.py',
        ),
        (
            'Video Swin',
            'mmaction/recognition/swin/swin-tiny-p244-w877_in1k-pre_8xb8-amp-32x2x1-30e_kinetics400-rgb.py',
        ),
        ('YOLOv6', 'mmyolo/yolov6/yolov6_m_syncbn_fast_8xb32-300e_coco.py'),
    ],
)
def test_a_recipe_in_the_manual_gives_the_packages_values(recipe, path):
    manual = {}
    page = (Path(__file__).parents[2] / 'docs/recipes.md').read_text()
    exec(
        re.search(rf'^optim_wrapper = dict\(  # {recipe}.*?(?=^```)', page, re.S | re.M)[0], manual
    )
    package, cfg = load(path)
    manual['optim_wrapper']['paramwise_cfg']['strict'] = True
    with in_scope(package):
        theirs = cfg.optim_wrapper
        assert differences(build_model(cfg), theirs, {**theirs, **manual['optim_wrapper']}) == []


@pytest.mark.parametrize(
    'path',
    [
        'mmdet/convnext/mask-rcnn_convnext-t-p4-w7_fpn_amp-ms-crop-3x_coco.py',
        'mmseg/convnext/convnext-tiny_upernet_8xb2-amp-160k_ade20k-512x512.py',
    ],
)
def test_stage_wise_decay_equals_the_packages_own(path):
    package, cfg = load(path)
    cfg.optim_wrapper.paramwise_cfg.decay_type = 'stage_wise'
    with in_scope(package):
        assert differences(build_model(cfg), cfg.optim_wrapper, translate(cfg.optim_wrapper)) == []


def classifier(**backbone):
    head = dict(type='LinearClsHead', num_classes=2, in_channels=8)
    with in_scope('mmpretrain'):
        return build_model(
            Config(dict(model=dict(type='ImageClassifier', backbone=backbone, head=head)))
        )


def lrs(model, **cfg):
    groups = param_groups(model, 1.0, layer_decay_rate=0.5, strict=True, **cfg)
    return {name: group['lr'] for group in groups for name in group['param_names']}


@pytest.mark.parametrize(
    ('backbone', 'named_map'),
    [
        (dict(type='VisionTransformer', arch='deit-tiny'), 'blocks'),
        (dict(type='BEiTViT', arch='deit-tiny'), None),
        (dict(type='ViTSAM', arch='base'), None),
        (dict(type='SwinTransformer', arch='tiny'), None),
        (dict(type='HiViT', arch='tiny'), None),
        (dict(type='MixMIMTransformer', arch='base'), None),
        (dict(type='ConvNeXt', arch='tiny'), 'convnext'),
        (dict(type='ConvNeXt', arch='small'), 'convnext'),
        (dict(type='ResNet', depth=50), 'resnet'),
        (dict(type='ResNetV1d', depth=152), 'resnet'),
    ],
    ids=str,
)
def test_factors_equal_get_layer_depth(backbone, named_map):
    model = classifier(**backbone)
    trainable = [name for name, param in model.named_parameters() if param.requires_grad]
    depths = {name: model.get_layer_depth(name) for name in trainable}
    expected = {name: 0.5 ** (count - layer - 1) for name, (layer, count) in depths.items()}
    assert lrs(model) == expected
    bare = {f'backbone.{name}': lr for name, lr in lrs(model.backbone).items()}
    assert bare == {name: lr for name, lr in expected.items() if name.startswith('backbone.')}
    if named_map:
        assert lrs(model, layer_map=named_map) == expected


def test_a_depth_that_mmpretrain_declines_is_read_from_the_structure():
    found = lrs(classifier(type='ResNet', depth=18))
    names = ['backbone.conv1.weight', 'backbone.layer4.1.conv1.weight', 'head.fc.weight']
    assert [found[name] for name in names] == [0.5**9, 0.5, 1]


@pytest.mark.parametrize('package', ['mmpretrain', 'mmseg', 'mmpose'])
def test_hrnet_has_a_layer_for_each_bottleneck_and_each_module(package):
    _, cfg = load('mmseg/_base_/models/fcn_hr18.py')
    with in_scope(package):
        model = build_model(Config(dict(model=dict(type='HRNet', extra=cfg.model.backbone.extra))))
    exponents = {'conv': 13, 'bn': 13, 'transition1': 8, 'transition2': 7, 'transition3': 3}
    blocks = [
        f'{stage}.{i}.'
        for stage, n in dict(layer1=4, stage2=1, stage3=4, stage4=3).items()
        for i in range(n)
    ]
    exponents |= {block: 12 - index for index, block in enumerate(blocks)}
    for name, lr in lrs(model).items():
        assert [lr] == [0.5**e for start, e in exponents.items() if name.startswith(start)], name
