"""The Grouped constructor against MMEngine's own, on random module trees."""

import copy
import logging
import random

import pytest
import torch
from mmengine.optim import DefaultOptimWrapperConstructor
from mmengine.utils.dl_utils import mmcv_full_available
from torch import nn

from mmoptim_ext import GroupedOptimWrapperConstructor

NAMES = ['a', 'ab', 'b', 'head', 'norm', 'bias', 'conv_offset', 'layer1', 'layer10', '0', '1']
KEYS = [*NAMES, '.a', '.bias', 'a.', 'a.b', 'weight', '.token', 'layer1.', 'nothing', '']
FACTORS = ['bias_lr_mult', 'bias_decay_mult', 'norm_decay_mult', 'dwconv_decay_mult']
FACTORS += ['flat_decay_mult', 'dcn_offset_lr_mult']
LAYERS = [
    lambda: nn.Linear(2, 2),
    lambda: nn.Conv2d(2, 2, 1),
    lambda: nn.Conv2d(2, 2, 1, groups=2),
    lambda: nn.Conv2d(1, 2, 1),
    lambda: nn.Conv1d(2, 2, 1, groups=2),
    lambda: nn.BatchNorm2d(2),
    lambda: nn.InstanceNorm1d(2, affine=True),
    lambda: nn.GroupNorm(1, 2),
    lambda: nn.LayerNorm((2, 2)),
    lambda: nn.MultiheadAttention(2, 1),
    lambda: nn.Embedding(2, 2),
    nn.PReLU,
    nn.ReLU,
]
if mmcv_full_available():
    from mmcv.ops import DeformConv2dPack, ModulatedDeformConv2dPack

    LAYERS += [lambda: DeformConv2dPack(2, 2, 3), lambda: ModulatedDeformConv2dPack(2, 2, 3)]


@pytest.fixture(autouse=True)
def _quiet():
    logging.disable(logging.WARNING)  # the stock constructor logs several lines for each tensor
    yield
    logging.disable(logging.NOTSET)


def random_tree(rng, depth, made):
    module = nn.Module() if depth and rng.random() < 0.8 else rng.choice(LAYERS)()
    for name in rng.sample(['token', 'bias', 'gamma'], rng.randint(0, 2)):
        if not hasattr(module, name):
            setattr(module, name, nn.Parameter(torch.ones(rng.choice([(), (2,), (1, 2)]))))
    for name in rng.sample(NAMES, rng.randint(1, 3) if depth else 0):
        if not hasattr(module, name):
            shared = made and rng.random() < 0.1
            child = rng.choice(made) if shared else random_tree(rng, depth - 1, made)
            module.add_module(name, child)
    made.append(module)
    return module


def random_case(seed):
    rng = random.Random(seed)
    model = random_tree(rng, 3, [])
    model.trainable = nn.Linear(2, 2)
    for param in list(model.parameters())[:-2]:
        param.requires_grad_(rng.random() > 0.1)
    if rng.random() < 0.3:
        model.trainable.tied = next(model.parameters())
    has_decay = rng.random() < 0.8
    optimizer = dict(type=rng.choice(['AdamW', 'SGD']), lr=0.1)
    factors = FACTORS if has_decay else ['bias_lr_mult', 'dcn_offset_lr_mult']
    paramwise = {key: rng.choice([0, 0.5, 1, 2.0]) for key in factors if rng.random() < 0.5}
    choices = dict(lr_mult=[0, 0.5, 2], lr=[0.05, 0.3], lars_exclude=[True], maximize=[True, False])
    if has_decay:
        optimizer['weight_decay'] = 0.02
        choices.update(decay_mult=[0, 0.5, 1], weight_decay=[0, 0.01])
    paramwise['custom_keys'] = {
        key: {name: rng.choice(v) for name, v in choices.items() if rng.random() < 0.3}
        for key in rng.sample(KEYS, rng.randint(0, 4))
    }
    return model, dict(optimizer=optimizer), dict(paramwise, bypass_duplicate=True)


def settings(cls, model, cfg, paramwise):
    optimizer = cls(copy.deepcopy(cfg), copy.deepcopy(paramwise))(model).optimizer
    names = {id(param): name for name, param in model.named_parameters()}
    records = {'params', 'param_names', 'lr_mult', 'decay_mult', 'lr_scale', 'weight_decay_scale'}
    return len(optimizer.param_groups), {
        names[id(param)]: {
            k: v for k, v in group.items() if k not in {*records, 'fused', 'foreach'}
        }
        for group in optimizer.param_groups
        for param in group['params']
    }


@pytest.mark.parametrize('first_seed', range(0, 300, 50))
def test_every_tensor_gets_the_stock_values_in_the_fewest_groups(first_seed):
    for seed in range(first_seed, first_seed + 50):
        case = random_case(seed)
        _, stock = settings(DefaultOptimWrapperConstructor, *case)
        groups, ours = settings(GroupedOptimWrapperConstructor, *case)
        assert ours == stock, f'seed {seed}'
        # At a base decay of 0 the factors keep groups apart, for a schedule that raises it.
        if 'weight_decay' in case[1]['optimizer']:
            assert groups == len({frozenset(v.items()) for v in stock.values()}), f'seed {seed}'


def halving(base):
    """A subclass as MMEngine's tutorial teaches them: it calls super() and edits the groups."""

    class Halving(base):
        def add_params(self, params, module, prefix='', is_dcn_module=None):
            before = len(params)
            super().add_params(params, module, prefix=prefix, is_dcn_module=is_dcn_module)
            if prefix.endswith('a') or is_dcn_module:
                for group in params[before:]:
                    group['lr'] = group.get('lr', self.base_lr) * self.paramwise_cfg['factor']

    return Halving


def test_a_subclass_that_extends_add_params_gets_the_stock_values():
    for seed in range(40):
        model, cfg, paramwise = random_case(seed)
        case = model, cfg, dict(paramwise, factor=0.5)
        _, stock = settings(halving(DefaultOptimWrapperConstructor), *case)
        _, ours = settings(halving(GroupedOptimWrapperConstructor), *case)
        assert ours == stock, f'seed {seed}'
