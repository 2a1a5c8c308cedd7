"""Small models, and short ways to ask what a constructor gives their tensors."""

import math

import torch
from torch import nn

import mmoptim_ext


class Box(nn.Module):
    """Holds modules, and for each tuple a tensor of that shape, in the order given."""

    def __init__(self, **parts):
        super().__init__()
        for name, part in parts.items():
            setattr(self, name, nn.Parameter(torch.ones(part)) if isinstance(part, tuple) else part)


def box(class_name, methods=None, **parts):
    return type(class_name, (Box,), methods or {})(**parts)


class Block(nn.Module):
    def __init__(self, width=4):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.fc1 = nn.Linear(width, width)
        self.fc2 = nn.Linear(width, width)


def blocks(depth, width=4, container=nn.ModuleList):
    return container().extend(Block(width) for _ in range(depth))


def vit(depth=3, methods=None, **extra):
    return box(
        'Vit',
        methods,
        cls_token=(1, 1, 4),
        pos_embed=(1, 5, 4),
        patch_embed=nn.Conv2d(3, 4, 2),
        blocks=blocks(depth),
        norm=nn.LayerNorm(4),
        **extra,
    )


def classifier(depth=3, methods=None):
    return Box(backbone=vit(depth, methods), head=nn.Linear(4, 2))


def constructor(recipe='Grouped', optimizer=None, **paramwise_cfg):
    cls = getattr(mmoptim_ext, f'{recipe}OptimWrapperConstructor')
    optimizer = optimizer or dict(type='AdamW', lr=1.0, weight_decay=0.1)
    return cls(dict(optimizer=optimizer), paramwise_cfg)


def plan(model, recipe='Grouped', optimizer=None, **paramwise_cfg):
    return constructor(recipe, optimizer, **paramwise_cfg).plan(model)


def values(model, key, recipe='Grouped', optimizer=None, **paramwise_cfg):
    """Return one setting by tensor name, as the optimizer is given it. Warnings are errors."""
    made = plan(model, recipe, optimizer, **{'strict': True, **paramwise_cfg})
    return {name: group.get(key) for group in made.param_groups() for name in group['param_names']}


def no_decay(model, recipe, **paramwise_cfg):
    return {n for n, v in values(model, 'weight_decay', recipe, **paramwise_cfg).items() if v == 0}


def exponents(model, **paramwise_cfg):
    """Return the powers of 0.5 in the lr. Without `rules`, that is the model's layer decay rate."""
    if 'rules' not in paramwise_cfg:
        paramwise_cfg['layer_decay_rate'] = 0.5
    return {n: -math.log2(lr) for n, lr in values(model, 'lr', **paramwise_cfg).items()}


def assert_by_prefix(actual, expected):
    """Every tensor has the value of its longest prefix in `expected`, and every prefix is used."""
    prefix_of = {
        name: max((p for p in expected if f'{name}.'.startswith(f'{p}.')), key=len, default=None)
        for name in actual
    }
    assert actual == {name: expected.get(prefix) for name, prefix in prefix_of.items()}
    assert set(prefix_of.values()) == set(expected)
