"""mmdet's own batch sampler and pipeline switch, resumed from any iteration."""

import numpy as np
import pytest
from mmengine.registry import DATASETS, TRANSFORMS
from toy_runs import ToyData, assert_same_weights, by_iteration, loader, train

pytest.importorskip('mmdet.datasets.samplers')
pytest.importorskip('mmdet.engine.hooks')


def shift(sample):
    return sample | dict(inputs=sample['inputs'] + np.random.rand())


@DATASETS.register_module(force=True)
class Pictures(ToyData):
    pipeline = staticmethod(shift)

    def get_data_info(self, index):
        return dict(width=index % 3, height=1)

    def __getitem__(self, index):
        return self.pipeline(super().__getitem__(index))


@TRANSFORMS.register_module(force=True)
class Stretch:
    def __call__(self, sample):
        return sample | dict(inputs=sample['inputs'] * np.random.rand())


def data(**changes):
    batches = dict(type='mmdet.AspectRatioBatchSampler')
    own = dict(dataset=dict(type='Pictures'), batch_sampler=batches)
    return dict(train_dataloader=loader(workers=2, persistent=True) | own | changes)


def test_the_pipeline_switch(tmp_path):
    switch = dict(
        type='mmdet.PipelineSwitchHook', switch_epoch=2, switch_pipeline=[dict(type='Stretch')]
    )
    saving = [dict(type='CheckpointHook', by_epoch=False, interval=5)]
    overrides = data() | dict(custom_hooks=[dict(type='SafeResumeHook'), switch, *saving])
    whole = train(tmp_path, **overrides)
    for name in ('iter_10', 'epoch_2', 'iter_15', 'epoch_3'):
        assert_same_weights(train(tmp_path / name, tmp_path / f'{name}.pth', **overrides), whole)


def test_aspect_ratio_batches_from_an_endless_sampler(tmp_path):
    overrides = by_iteration(20, 9) | data(sampler=dict(type='InfiniteSampler'))
    without_the_hook = train(tmp_path / 'stock', custom_hooks=[], **overrides)
    assert_same_weights(train(tmp_path, **overrides), without_the_hook)
    resumed = train(tmp_path / 'again', tmp_path / 'iter_9.pth', **overrides)
    assert_same_weights(resumed, without_the_hook)
