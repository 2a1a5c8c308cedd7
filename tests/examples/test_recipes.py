"""Runs docs/recipes.md as printed, against each project's formulas.

TSM, Video Swin and YOLOv6 are compared with their packages, in classic/test_openmmlab_models.py.
"""

import copy
import math
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from types import SimpleNamespace as Args

import pytest
import torch
from grouping.grouping_toys import Box, box
from mmengine.model import BaseModel
from mmengine.optim import build_optim_wrapper
from mmengine.registry import PARAM_SCHEDULERS
from processes import ROOT
from torch import nn
from toy_runs import loader, train

import mmoptim_ext

PAGE = (ROOT / 'docs/recipes.md').read_text()
BLOCKS = {title: code for code, title in re.findall(r'```py\w*\n(.*?# (.*?)\n.*?)```', PAGE, re.S)}
STEPS = 2  # in an epoch


def printed(*titles, **names):
    """Return the variables that these blocks set."""
    names = vars(mmoptim_ext) | names
    scope = dict(names)
    for title in titles:
        exec(BLOCKS[title], scope)
    return {key: value for key, value in scope.items() if key not in names}


def cosine(progress):
    return (1 + math.cos(math.pi * progress)) / 2


def loss_of(model):
    """Its gradient is long enough to be clipped, and changes with the weights."""
    return sum((3 * (param - 2)).pow(2).sum() for param in model.parameters())


@dataclass
class Recipe:
    """What a project does. `tensors` gives each name's lr factor and decay factor."""

    model: nn.Module
    tensors: dict
    lr: Callable  # of the iteration and a tensor's lr factor
    decay: Callable  # of the iteration
    clip: float = math.inf
    betas: tuple = (0.9, 0.999)
    eps: float = 1e-8
    lamb: dict = field(default_factory=dict)

    def __post_init__(self):
        self.model.double()
        self.start = copy.deepcopy(self.model)

    def direction(self, t, weight, decay, first, second):
        if self.lamb.get('bias_correction', True):
            first, second = (m / (1 - b ** (t + 1)) for m, b in zip((first, second), self.betas))
        update = first / (second.sqrt() + self.eps) + decay * weight
        adapts = self.lamb and (decay or self.lamb['always_adapt']) and weight.any()
        return update * weight.norm() / update.norm() if adapts else update

    def check(self, iterations):
        """Train a copy by the formulas, and compare the weights."""
        params = dict(self.start.named_parameters())
        assert params.keys() == self.tensors.keys()
        moments = {name: torch.zeros(2, *param.shape).double() for name, param in params.items()}
        for t in range(iterations):
            self.start.zero_grad()
            loss_of(self.start).backward()
            nn.utils.clip_grad_norm_(params.values(), self.clip)
            for name, (lr_factor, decay_factor) in self.tensors.items():
                weight, grad, (first, second) = params[name].data, params[name].grad, moments[name]
                first.lerp_(grad, 1 - self.betas[0])
                second.lerp_(grad**2, 1 - self.betas[1])
                decay = self.decay(t) * decay_factor
                weight -= self.lr(t, lr_factor) * self.direction(t, weight, decay, first, second)
        trained = dict(self.model.named_parameters())
        torch.testing.assert_close(trained, params, rtol=0, atol=1e-9)

    def check_config(self, folder, title, epochs):
        class Model(BaseModel):
            def forward(self, *_, **__):
                return dict(loss=loss_of(self))

        model = Model()
        model.backbone = self.model
        cfg = printed(title)
        cfg.setdefault('default_hooks', {}).update(checkpoint=None, logger=None)
        runner = train(
            folder,
            model=model,
            train_dataloader=loader(size=4 * STEPS),
            train_cfg=dict(by_epoch=True, max_epochs=epochs),
            custom_hooks=[],
            **cfg,
        )
        self.model = runner.model.backbone  # the config was copied
        self.check(epochs * STEPS)

    def check_loop(self, optimizer, epochs, before=(), after=()):
        for t in range(epochs * STEPS):
            for schedule in before:
                schedule.seek(t)
            optimizer.zero_grad()
            loss_of(self.model).backward()
            nn.utils.clip_grad_norm_(self.model.parameters(), self.clip)
            optimizer.step()
            for schedule in after:
                schedule.seek(t)
        self.check(epochs * STEPS)


def mar(warmup, after_warmup):
    model = Box(mask_token=(1, 1, 2), encoder=nn.Linear(2, 2), diffloss=Box(weight=(2, 2)))
    decayed = {'mask_token': 1, 'encoder.weight': 1, 'encoder.bias': 0, 'diffloss.weight': 0}
    return Recipe(
        model,
        {name: (1, factor) for name, factor in decayed.items()},
        lr=lambda t, _: 8e-4 * t / warmup if t < warmup else after_warmup(t),
        decay=lambda t: 0.02,
        clip=3,
        betas=(0.9, 0.95),
    )


def test_mar_config(tmp_path):
    mar(100 * STEPS, lambda t: 8e-4).check_config(tmp_path, 'MAR', epochs=103)


@pytest.mark.parametrize(
    ('curve', 'after_warmup'),
    [('constant', lambda t: 8e-4), ('cosine', lambda t: 1e-4 + 7e-4 * cosine((t - 4) / 8))],
)
def test_mar_loop(curve, after_warmup):
    recipe = mar(4, after_warmup)
    args = Args(
        lr=8e-4, weight_decay=0.02, lr_schedule=curve, min_lr=1e-4, warmup_epochs=2, epochs=6
    )
    made = printed('main_mar.py', model=recipe.model, args=args, data_loader_train=range(STEPS))
    recipe.check_loop(made['optimizer'], 6, before=[made['schedule']])


def spark_lr(peak, warmup_epochs, epochs):
    warmup, total = warmup_epochs * STEPS, epochs * STEPS

    def lr(t, factor):
        if t < warmup:
            return peak * factor * (0.005 + 0.995 * t / warmup)
        return peak * factor * (0.001 + 0.999 * cosine((t - warmup) / (total - 1 - warmup)))

    return lr


def stage(depth):
    return nn.Sequential(*(Box(conv=nn.Conv2d(2, 2, 1, bias=False)) for _ in range(depth)))


def spark_pretraining():
    """An encoder and a decoder, which layer decay would take for two towers."""
    tokens = nn.ParameterList([torch.ones(1, 2, 1, 1)])
    model = Box(encoder=stage(2), decoder=stage(2), mask_tokens=tokens, gamma=(2,))
    tensors = {f'{part}.{i}.conv.weight': (1, 1) for part in ('encoder', 'decoder') for i in (0, 1)}
    return Recipe(
        model,
        tensors | {'mask_tokens.0': (1, 0), 'gamma': (1, 0)},
        lr=spark_lr(3.2e-3, 40, 44),
        decay=lambda t: 0.2 + (0.04 - 0.2) * cosine(t / (44 * STEPS - 1)),
        clip=5,
        betas=(0.9, 0.95),
        eps=1e-6,
        lamb=dict(always_adapt=False),
    )


def test_spark_pretraining_config(tmp_path):
    spark_pretraining().check_config(tmp_path, 'SparK pre-training', epochs=44)


def test_spark_pretraining_loop():
    recipe = spark_pretraining()
    args = Args(lr=3.2e-3, ada=0.95, wd=0.04, wde=0.2, wp_ep=40, ep=44)
    names = dict(model_without_ddp=recipe.model, args=args, iters_train=STEPS)
    made = printed('pretrain/main.py', 'either main.py', **names)
    recipe.check_loop(made['optimizer'], 44, before=[made['schedule'], made['decay']])


def spark_fine_tuning():
    """ResNet-50's layers. In their script, the model says which layer a tensor is in."""
    stages = dict(layer1=[1] * 3, layer2=[2, 2, 3, 3], layer3=[4, 4, 4, 5, 5, 5], layer4=[6] * 3)
    layers = {f'{s}.{b}.conv.weight': i for s, ids in stages.items() for b, i in enumerate(ids)}
    layers |= {'conv1.weight': 0, 'fc.weight': 7, 'fc.bias': 7}
    model = box(
        'ResNet',
        dict(get_layer_id_and_scale_exp=lambda self, name: (layers[name], 7 - layers[name])),
        conv1=nn.Conv2d(3, 2, 1, bias=False),
        **{name: stage(len(ids)) for name, ids in stages.items()},
        fc=nn.Linear(2, 5),
    )
    return Recipe(
        model,
        {name: (0.7 ** (7 - layer), name != 'fc.bias') for name, layer in layers.items()},
        lr=spark_lr(0.016, 5, 8),
        decay=lambda t: 0.02,
        eps=1e-6,
        lamb=dict(always_adapt=True, bias_correction=False),
    )


def test_spark_fine_tuning_config(tmp_path):
    spark_fine_tuning().check_config(tmp_path, 'SparK fine-tuning', epochs=8)


def test_spark_fine_tuning_loop():
    recipe = spark_fine_tuning()
    args = Args(lr=0.016, wd=0.02, lr_scale=0.7, wp_ep=5, ep=8)
    names = dict(model=recipe.model, args=args, iters_train=STEPS)
    made = printed('downstream_imagenet/util.py', 'either main.py', **names)
    recipe.check_loop(made['optimizer'], 8, before=[made['schedule']])


def intern_image(rate, dcn, start=0.0, end=0.0, lag=0):
    """Six epochs of timm's cosine, which spans the two of the warm-up too."""

    def lr(t, factor):
        t, peak = max(0, t - lag), 2e-5 * factor
        return start + (peak - start) * t / 4 if t < 4 else end + (peak - end) * cosine(t / 12)

    model = box(
        'InternImage',
        dict(lr_decay_keywords=lambda self, rate: {'levels.1.': 1, 'levels.0.': rate}),
        levels=nn.ModuleList(Box(offset=nn.Linear(2, 2), mask=(2, 2)) for _ in range(2)),
    )
    block = {'offset.weight': (dcn, 1), 'offset.bias': (dcn, 0), 'mask': (1, 1)}
    tensors = {
        f'levels.{level}.{name}': (layer_factor * factor, decayed)
        for level, layer_factor in enumerate([rate, 1])
        for name, (factor, decayed) in block.items()
    }
    return Recipe(model, tensors, lr, decay=lambda t: 0.05, clip=5)


def test_intern_image_config(tmp_path):
    intern_image(0.9, 0.1).check_config(tmp_path, 'InternImage fine-tuning', epochs=6)


@pytest.mark.parametrize('fine_tunes', [True, False])
def test_intern_image_loop(fine_tunes):
    recipe = intern_image(*(0.9, 0.1) if fine_tunes else (1, 1), start=2e-8, end=2e-7, lag=1)
    settings = Args(
        **dict(BASE_LR=2e-5, WARMUP_LR=2e-8, MIN_LR=2e-7, WEIGHT_DECAY=0.05),
        **dict(EPOCHS=6, WARMUP_EPOCHS=2, LR_LAYER_DECAY=fine_tunes, LR_LAYER_DECAY_RATIO=0.9),
        OPTIMIZER=Args(DCN_LR_MUL=0.1 if fine_tunes else None),
    )
    names = dict(model=recipe.model, config=Args(TRAIN=settings), data_loader_train=range(STEPS))
    made = printed('classification/main.py', **names)
    recipe.check_loop(made['optimizer'], 6, after=[made['lr_scheduler']])


def test_intern_image_detection():
    levels = nn.ModuleList(Box(blocks=stage(depth)) for depth in (4, 4, 18, 4))
    head = Box(sampling_offsets=(2, 2), reference_points=(2, 2), relative_position=(2, 2))
    model = Box(backbone=Box(patch_embed=nn.Conv2d(3, 2, 1), levels=levels), bbox_head=head)
    cfg = printed('InternImage detection')['optim_wrapper']
    cfg['optimizer'] = dict(type='AdamW', lr=1, weight_decay=0.05)
    groups = build_optim_wrapper(model, cfg).optimizer.param_groups
    found = {name: (g['lr'], g['weight_decay']) for g in groups for name in g['param_names']}
    for name, expected in {
        'backbone.patch_embed.weight': (0.9**31, 0.05),
        'backbone.levels.1.blocks.0.conv.weight': (0.9**26, 0.05),
        'backbone.levels.3.blocks.3.conv.weight': (0.9, 0.05),
        'bbox_head.sampling_offsets': (0.01, 0),
        'bbox_head.reference_points': (0.01, 0.05),
        'bbox_head.relative_position': (1, 0),
    }.items():
        assert found[name] == pytest.approx(expected), name


def test_clip():
    model = Box(logit_scale=(1, 1), ln_pre=Box(weight=(2, 2)), proj=(2, 2))
    cfg = printed('CLIP')
    wrapper = build_optim_wrapper(model, cfg['optim_wrapper'])
    schedule = PARAM_SCHEDULERS.build(dict(cfg['param_scheduler'], optimizer=wrapper, end=5000))
    groups = wrapper.optimizer.param_groups
    assert [(g['param_names'], g['weight_decay'], g['betas'], g['eps']) for g in groups] == [
        (['logit_scale', 'ln_pre.weight'], 0, (0.9, 0.98), 1e-6),
        (['proj'], 0.2, (0.9, 0.98), 1e-6),
    ]
    for t, factor in {0: 0, 500: 0.25, 2000: 1, 3000: 0.75, 5000: 0}.items():
        schedule.seek(t)
        assert [group['lr'] for group in groups] == pytest.approx([5e-4 * factor] * 2)


@pytest.mark.parametrize(('batch', 'decay'), [(16, 5e-4), (24, 5.625e-4), (128, 1e-3)])
def test_yolo(batch, decay):
    cfg = printed('YOLOv5')['optim_wrapper']
    cfg['optimizer']['batch_size_per_gpu'] = batch
    model = Box(conv=nn.Conv2d(2, 2, 1, bias=False), bn=nn.BatchNorm2d(2))
    groups = build_optim_wrapper(model, cfg).optimizer.param_groups
    assert [g['param_names'] for g in groups] == [['conv.weight'], ['bn.weight'], ['bn.bias']]
    assert [g['weight_decay'] for g in groups] == pytest.approx([decay, 0, 0])
    assert {(g['lr'], g['momentum'], g['nesterov']) for g in groups} == {(0.01, 0.937, True)}
