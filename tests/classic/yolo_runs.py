"""A small detector's kinds of tensors, trained under mmyolo's own hook. As a script: on ranks."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
from mmengine.model import BaseModel
from mmengine.registry import MODELS
from torch import nn
from toy_runs import assert_same_weights, train

from benchmarks.shipped_configs import import_package

V5 = 'mmyolo.YOLOv5OptimizerConstructor'
V7 = 'mmyolo.YOLOv7OptimWrapperConstructor'
OURS = 'YOLOOptimWrapperConstructor'
HOOK = dict(
    type='mmyolo.YOLOv5ParamSchedulerHook', max_epochs=4, warmup_epochs=2, warmup_mim_iter=1
)


@MODELS.register_module(force=True)
class ToyYolo(BaseModel):
    def __init__(self, implicit=False):
        from mmyolo.models.dense_heads.yolov7_head import ImplicitM

        super().__init__()
        with torch.random.fork_rng():
            torch.manual_seed(0)
            self.backbone = nn.Sequential(
                nn.Conv2d(4, 4, 1, bias=False), nn.BatchNorm2d(4), nn.SiLU()
            )
            self.neck = nn.Sequential(nn.Conv2d(4, 4, 1, bias=False), nn.BatchNorm2d(4), nn.SiLU())
            self.head = nn.Sequential(nn.Conv2d(4, 1, 1), *[ImplicitM(1)] * implicit)

    def forward(self, inputs, target, mode='loss'):
        output = self.head(self.neck(self.backbone(inputs[..., None, None])))
        return {'loss': (output.flatten() - target).pow(2).mean()}


def settings(constructor, implicit=False, hook=HOOK, **paramwise_cfg):
    """Twelve images a GPU scale the decay by 60/64 on one rank, and by 72/64 on two."""
    import_package('mmyolo')
    optimizer = dict(type='SGD', lr=0.01, momentum=0.937, nesterov=True, weight_decay=0.05)
    if 'YOLO' in constructor:
        optimizer['batch_size_per_gpu'] = 12
    wrapper = dict(type='OptimWrapper', constructor=constructor, optimizer=optimizer)
    return dict(
        model=dict(type='ToyYolo', implicit=implicit),
        optim_wrapper=dict(wrapper, paramwise_cfg=paramwise_cfg or None),
        default_hooks=dict(param_scheduler=hook),
    )


if __name__ == '__main__':
    dist.init_process_group('gloo')
    ranks = dict(
        launcher='pytorch',
        model_wrapper_cfg=dict(type='MMDistributedDataParallel', device_ids=None),
    )
    theirs, ours = (train(Path(sys.argv[1]) / c, **settings(c), **ranks) for c in (V5, OURS))
    assert ours.recorder.decay[0]['module.head.0.weight'] == 0.05 * (72 / 64)
    assert ours.recorder.lr == theirs.recorder.lr
    assert_same_weights(ours, theirs)
