"""Samplers and hooks of mmdet and mmpose that keep state of their own, against stock MMEngine."""

from unittest import mock

import pytest
import torch
from mmengine.registry import DATASETS, OPTIM_WRAPPER_CONSTRUCTORS
from stopped_runs import assert_exact, assert_exact_or_said, broken, data, looping, stock
from toy_runs import ToyData

pytest.importorskip('mmdet.datasets.samplers')


class Shaped(ToyData):
    def get_data_info(self, index):
        return dict(width=index % 3, height=1)


@DATASETS.register_module(force=True)
class TwoSources(torch.utils.data.ConcatDataset):
    metainfo = {}

    def __init__(self, noise):
        super().__init__([Shaped(12, noise), Shaped(18, noise)])


@pytest.mark.parametrize('workers', [0, 2])
@pytest.mark.parametrize('name', ['MultiSourceSampler', 'GroupMultiSourceSampler'])
def test_a_multi_source_sampler_gives_stocks_batches(tmp_path, name, workers):
    cfg = data(dataset='TwoSources', workers=workers)
    cfg['sampler'] = dict(type=f'mmdet.{name}', batch_size=4, source_ratio=[1, 3])
    settings = looping('iterations', cfg)
    assert_exact(broken(tmp_path / 'broken', 5, 11, **settings), stock(tmp_path, **settings))


@pytest.mark.parametrize('stop', [4, 6, 8, 14])
def test_mmposes_switch_of_the_loader(tmp_path, stop):
    with mock.patch.dict(OPTIM_WRAPPER_CONSTRUCTORS.module_dict):  # mmpose takes one of our names
        pytest.importorskip('mmpose.engine.hooks')
    switch = dict(
        type='mmpose.YOLOXPoseModeSwitchHook',
        num_last_epochs=1,
        new_train_dataset=dict(type='ToyData', noise=1.0),
    )
    settings = looping('epochs', data(workers=2, persistent=True)) | dict(hooks=[switch])
    run, oracle = broken(tmp_path / 'broken', stop, **settings), stock(tmp_path, **settings)
    assert sorted(run.steps) == list(range(18))
    (assert_exact if stop < 12 else assert_exact_or_said)(run, oracle)
