import collections
import functools
import gc
import http.server
import threading

import numpy as np
import pytest
import torch
from mmengine.config import ConfigDict
from mmengine.runner.checkpoint import CheckpointLoader
from toy_runs import Messages, train

from mmoptim_ext import ConfigError, SafeResumeHook, load_checkpoint
from mmoptim_ext.checkpoints.folder import Folder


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
    before = dict(CheckpointLoader._schemes)
    train(tmp_path, train_cfg=dict(by_epoch=True, max_epochs=1))
    assert CheckpointLoader._schemes == before
    if hasattr(torch.serialization, 'get_safe_globals'):
        assert 'HistoryBuffer' not in str(torch.serialization.get_safe_globals())


def test_a_url_is_loaded_as_carefully_as_a_file(tmp_path, monkeypatch):
    monkeypatch.setenv('TORCH_HOME', str(tmp_path))
    monkeypatch.setenv('no_proxy', '127.0.0.1')
    torch.save({'a': 1}, tmp_path / 'good.pth')
    torch.save(Reduces(eval, ('1',)), tmp_path / 'bad.pth')
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(('127.0.0.1', 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url, hook = f'http://127.0.0.1:{server.server_port}', SafeResumeHook()
        try:
            assert CheckpointLoader.load_checkpoint(f'{url}/good.pth') == {'a': 1}
            with pytest.raises(ConfigError, match='builtins.eval'):
                CheckpointLoader.load_checkpoint(f'{url}/bad.pth')
        finally:
            hook.after_run(None)
            server.shutdown()


@pytest.mark.parametrize(
    ('pointer', 'expected'),
    [
        ('/moved/away/epoch_9.pth', 'epoch_9.pth'),
        ('/moved/away/epoch_8.pth', 'epoch_10.pth'),  # deleted before the pointer was renewed
        ('', 'epoch_10.pth'),
        ('epoch_11.pth', 'epoch_10.pth'),
    ],
)
def test_the_latest_whole_checkpoint_is_found(tmp_path, pointer, expected):
    for name in ('epoch_9.pth', 'epoch_10.pth', 'best_loss_epoch_12.pth'):
        torch.save({}, tmp_path / name)
    (tmp_path / 'epoch_11.pth').write_bytes(b'PK')
    (tmp_path / 'last_checkpoint').write_text(pointer)
    with Messages():
        assert Folder(str(tmp_path)).newest() == str(tmp_path / expected)


def test_only_the_runs_own_files_count_wherever_it_keeps_them(tmp_path):
    for name in ('run/pretrained_r50.pth', 'store/run/step_03.pth'):
        (tmp_path / name).parent.mkdir(parents=True)
        torch.save({}, tmp_path / name)
    assert Folder(str(tmp_path / 'run')).newest() is None
    found = Folder(str(tmp_path / 'run'), str(tmp_path / 'store'), 'step_{:02d}.pth').newest()
    assert found == str(tmp_path / 'store/run/step_03.pth')
