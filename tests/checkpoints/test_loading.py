import collections
import gc

import numpy as np
import pytest
import torch
from mmengine.config import ConfigDict
from mmengine.runner.checkpoint import CheckpointLoader
from toy_runs import train

from mmoptim_ext import ConfigError, load_checkpoint
from mmoptim_ext.checkpoints.unpickling import DamagedCheckpoint, verify


@pytest.mark.parametrize('zipped', [True, False])
def test_plain_data_loads(tmp_path, zipped):
    data = dict(
        options=ConfigDict(a=dict(b=(1, 2.5))),
        counts=collections.Counter([1, 1]),
        kinds=[{1}, b'x', torch.bfloat16, torch.Size([2]), np.float32(1.5), range(3)],
    )
    tensors = [torch.nn.Parameter(torch.ones(2)), torch.ones(2).bfloat16(), np.arange(3)]
    torch.save([data, tensors], tmp_path / 'a.pth', _use_new_zipfile_serialization=zipped)
    loaded_data, loaded_tensors = load_checkpoint(str(tmp_path / 'a.pth'))
    assert loaded_data == data
    torch.testing.assert_close(loaded_tensors, tensors)


class Reduces:
    def __init__(self, *recipe):
        self.recipe = recipe

    def __reduce__(self):
        return self.recipe


@pytest.mark.parametrize(
    ('content', 'name'),
    [
        (torch.nn.Linear(1, 1), 'torch.nn.modules.linear.Linear'),
        (Reduces(eval, ('1',)), 'builtins.eval'),
        (Reduces(getattr, (ConfigDict, '__init__')), '__init__'),
        (Reduces(torch.load, ('other.pth',)), 'load'),
    ],
)
@pytest.mark.parametrize('zipped', [True, False])
def test_all_else_is_refused_by_name(tmp_path, content, name, zipped):
    torch.save(content, tmp_path / 'a.pth', _use_new_zipfile_serialization=zipped)
    with pytest.raises(ConfigError, match=f'{name}.*--trust-checkpoint'):
        load_checkpoint(str(tmp_path / 'a.pth'))


def test_torchscript_is_refused(tmp_path):
    torch.jit.trace(torch.nn.Linear(1, 1), torch.ones(1)).save(tmp_path / 'a.pth')
    with pytest.raises(ConfigError, match='TorchScript'):
        load_checkpoint(str(tmp_path / 'a.pth'))


def test_the_loader_is_only_lent(tmp_path):
    gc.collect()  # hooks of runs that never started
    before = CheckpointLoader.load_checkpoint, torch.load
    train(tmp_path, train_cfg=dict(by_epoch=True, max_epochs=1))
    assert (CheckpointLoader.load_checkpoint, torch.load) == before
    if hasattr(torch.serialization, 'get_safe_globals'):
        assert 'HistoryBuffer' not in str(torch.serialization.get_safe_globals())


@pytest.mark.parametrize('content', [b'', bytes(20_000), b'\x80\x02' + b'x' * 99, b'PK'])
def test_what_is_no_checkpoint_is_damaged(tmp_path, content):
    (tmp_path / 'a.pth').write_bytes(content)
    with pytest.raises(DamagedCheckpoint):
        verify(str(tmp_path / 'a.pth'))
