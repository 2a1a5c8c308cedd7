"""A small model and config for the tests of `mmoptim explain`."""

import os

import torch
from mmengine.model import BaseModel
from mmengine.optim import (
    DefaultOptimWrapperConstructor,
    OptimWrapperDict,
    build_optim_wrapper,
)
from mmengine.registry import MODELS, OPTIM_WRAPPER_CONSTRUCTORS
from torch import nn

MARKUP = '<img src=x onerror="alert(1)"></td><b>$a_[bold]é'
GROUPED = 'GroupedOptimWrapperConstructor'
STOCK = 'DefaultOptimWrapperConstructor'


@MODELS.register_module(force=True)
class ExplainedNet(BaseModel):
    devices = []

    def __init__(self, width=4, quirk=None):
        super().__init__()
        self.quirk = quirk
        self.stem = nn.Linear(width, width)
        self.blocks = nn.Sequential(
            *(nn.Sequential(nn.Linear(width, width), nn.LayerNorm(width)) for _ in range(3))
        )
        self.head = nn.Linear(width, width)
        self.devices.append(self.head.weight.device.type)
        self.drop_rates = [rate.item() for rate in torch.linspace(0, 0.1, 3)]
        if quirk == 'reads weights':
            self.head.weight.sum().item()
        elif quirk == 'prints':
            print('from Python')
            os.write(1, b'from C')
        elif quirk == 'markup':
            self.register_parameter(MARKUP, nn.Parameter(torch.ones(1)))
        elif quirk and quirk.startswith('named '):
            self.register_parameter(quirk.removeprefix('named '), nn.Parameter(torch.ones(1, 2)))
        elif quirk == 'tied':
            self.head.weight = self.stem.weight
        elif quirk == 'child named module':
            self.module = nn.Linear(width, width)

    def train(self, mode=True):
        if self.quirk == 'frozen stem':
            self.stem.requires_grad_(False)
        return super().train(mode)

    def forward(self, inputs, mode):
        return {'loss': self.head(self.blocks(self.stem(inputs))).square().mean()}


@OPTIM_WRAPPER_CONSTRUCTORS.register_module(force=True)
class PastedConstructor(DefaultOptimWrapperConstructor):
    def add_params(self, params, module):
        for name, param in module.named_parameters():
            factor = self.paramwise_cfg.get('head_mult') if name.startswith('head') else 1
            params.append({'params': [param], 'lr': self.base_lr * factor})
        self.paramwise_cfg.get('bias_lr_mult')  # read, and then not used


@OPTIM_WRAPPER_CONSTRUCTORS.register_module(force=True)
class PastedPairConstructor:
    def __init__(self, optim_wrapper_cfg, paramwise_cfg=None):
        self.cfg = optim_wrapper_cfg

    def __call__(self, model):
        return OptimWrapperDict(
            **{n: build_optim_wrapper(getattr(model, n), c) for n, c in self.cfg.items()}
        )


def wrapper(constructor=GROUPED, **paramwise_cfg):
    optimizer = dict(type='AdamW', lr=0.01, weight_decay=0.1)
    return dict(constructor=constructor, optimizer=optimizer, paramwise_cfg=paramwise_cfg)


def config(optim_wrapper=None, quirk=None, **rest):
    model = dict(type='ExplainedNet', quirk=quirk)
    train_cfg = dict(by_epoch=True, max_epochs=4)
    return dict(model=model, optim_wrapper=optim_wrapper or wrapper(), train_cfg=train_cfg) | rest
