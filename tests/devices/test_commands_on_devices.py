"""Our commands on the CPU and on CUDA, in this process, since a new one can take 20 s to start."""

import signal

import pytest
import torch
import torch.distributed as dist
from mmengine.registry import MODELS
from torch import nn
from toy_runs import (
    VALIDATION,
    ToyNet,
    assert_same_weights,
    loader,
    optim,
    train,
    weights,
    write_config,
)

from mmoptim_ext.cli import main

ADAMW = dict(type='AdamW', lr=0.01, weight_decay=0.1)
WINDOWS = dict(clip_grad=dict(max_norm=0.5), accumulative_counts=2)
TWO_EPOCHS = dict(train_cfg=dict(by_epoch=True, max_epochs=2))


@pytest.fixture(autouse=True)
def deterministic_only_here():
    yield
    torch.use_deterministic_algorithms(False)
    torch.backends.cudnn.deterministic = False


def stopped_and_whole(folder, *flags, hooks=(), **settings):
    """Return the last checkpoints of a run that SIGTERM stops inside a window, and of another."""

    def command(name, *more_hooks):
        (folder / name).mkdir(exist_ok=True)
        path = write_config(folder / name / 'c.py', custom_hooks=[*hooks, *more_hooks], **settings)
        return main(['train', path, '--resume', *flags])

    settings = TWO_EPOCHS | dict(optim_wrapper=optim(wrapper=WINDOWS)) | settings
    with pytest.raises(SystemExit, match=str(128 + signal.SIGTERM)):
        command('stopped', dict(type='Sends', at=4))
    assert (folder / 'stopped/run/resume_iter_5.pth').exists()
    assert command('stopped') == command('whole') == 0
    return folder / 'stopped/run/epoch_2.pth', folder / 'whole/run/epoch_2.pth'


@pytest.mark.parametrize('flags', [[], ['--amp']], ids=['float32', 'amp'])
def test_train_stop_resume_and_export(tmp_path, device, flags):
    settings = dict(VALIDATION, model=dict(type='NormNet', dropout=0.3))
    settings['train_dataloader'] = loader(noise=0.3) | dict(pin_memory=device == 'cuda')
    hooks = [dict(type='FastEMAHook', momentum=0.2)]
    resumed, whole = stopped_and_whole(tmp_path, *flags, hooks=hooks, **settings)
    assert_same_weights(resumed, whole)
    assert main(['export', str(resumed), '-o', str(tmp_path / 'model.pth')]) == 0
    assert_same_weights(tmp_path / 'model.pth', whole)
    assert not torch.equal(weights(whole)['head.weight'], ToyNet().head.weight)


@MODELS.register_module(force=True)
class Recurrent(ToyNet):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(4, 4, num_layers=2, dropout=0.5)

    def forward(self, inputs, target=None, mode='loss'):
        return super().forward(self.lstm(inputs)[0], target, mode)


def test_an_lstm_with_dropout_resumes_exactly(tmp_path, device):
    settings = dict(model=dict(type='Recurrent'), randomness=dict(seed=0, deterministic=True))
    assert_same_weights(*stopped_and_whole(tmp_path, **settings))


@MODELS.register_module(force=True)
class PlainDict(ToyNet):
    def state_dict(self, *args, **kwargs):
        return dict(super().state_dict(*args, **kwargs))


@pytest.mark.parametrize('runner_type', ['Runner', 'FlexibleRunner'])
def test_a_state_dict_may_be_a_plain_dict(tmp_path, runner_type):
    settings = dict(model=dict(type='PlainDict'), runner_type=runner_type)
    assert_same_weights(*stopped_and_whole(tmp_path, **settings))


@pytest.fixture
def one_rank(tmp_path, monkeypatch, device):
    for name in ('RANK', 'LOCAL_RANK'):
        monkeypatch.setenv(name, '0')
    for name in ('GLOO_SOCKET_IFNAME', 'NCCL_SOCKET_IFNAME'):
        monkeypatch.setenv(name, 'lo')
    backend = 'nccl' if device == 'cuda' else 'gloo'
    dist.init_process_group(backend, f'file://{tmp_path}/store', rank=0, world_size=1)
    yield
    dist.destroy_process_group()


ZERO = ADAMW | dict(type='ZeroShardedOptimizer', optimizer_type='AdamW')
ENGINES = dict(
    zero=dict(optim_wrapper=optim(optimizer=ZERO, wrapper=WINDOWS)),
    fsdp1=dict(runner_type='FlexibleRunner', strategy=dict(type='FSDPStrategy', units='Linear')),
    fsdp2=dict(runner_type='FlexibleRunner', strategy=dict(type='FSDP2Strategy', units='Linear')),
)


@pytest.mark.parametrize('engine', ENGINES)
def test_sharding_on_one_rank_trains_as_without_and_resumes_exactly(tmp_path, one_rank, engine):
    if engine != 'zero' and torch.__version__ < '2.6':
        pytest.skip('FSDP is tested from torch 2.6 on')
    resumed, whole = stopped_and_whole(tmp_path, '--launcher', 'pytorch', **ENGINES[engine])
    assert_same_weights(resumed, whole)
    train(tmp_path / 'plain', optim_wrapper=optim(wrapper=WINDOWS), **TWO_EPOCHS)
    assert_same_weights(whole, tmp_path / 'plain/epoch_2.pth', 1e-5)
