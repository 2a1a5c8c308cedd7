"""What shows only on several ranks."""

import datetime
import time
from pathlib import Path

import pytest
import torch
from mmengine.hooks import Hook
from mmengine.model import BaseModel
from mmengine.registry import MODELS
from mmengine.runner import Runner
from processes import Job, run_ranks
from stopped_runs import DDP, data, leg, on_two_ranks, saving, stop_after
from toy_runs import VALIDATION, ToyNet, config, train

from mmoptim_ext.checkpoints.weights import read_checkpoint, weights_of
from mmoptim_ext.run import gradients


def call(function, folder):
    """Return the arguments of Python that call a function of this file."""
    path = f'import sys; sys.path.append({str(Path(__file__).parent)!r}); import {__name__}'
    return '-c', f'{path}; {__name__}.{function.__name__}({str(folder)!r})'


@MODELS.register_module(force=True)
class ChannelsLast(BaseModel):
    def __init__(self):
        super().__init__()
        self.conv = torch.nn.Conv2d(4, 3, 2).to(memory_format=torch.channels_last)

    def forward(self, inputs, target, mode):
        images = inputs[:, :, None, None] * torch.arange(4.0).view(2, 2)
        return dict(loss=(self.conv(images).sum((1, 2, 3)) - target).square().mean())


def resumes_channels_last(folder):
    gradients.MOST_GRADIENT_BYTES = 0
    optimizer = dict(type='AdamW', lr=0.01, fused=True)
    settings = DDP | dict(model=dict(type='ChannelsLast'), train_dataloader=data(batch_size=2))
    settings['optim_wrapper'] = dict(optimizer=optimizer, accumulative_counts=4)
    leg(folder, stop_after(1), **settings)
    resumed, whole = leg(folder, resume=True, **settings), leg(folder / 'whole', **settings)
    torch.testing.assert_close(resumed.weights, whole.weights, rtol=0, atol=1e-6)
    return resumed.first


@pytest.mark.skipif(torch.__version__ < '2.4', reason='no fused kernel for the CPU')
def test_the_mean_of_unfinished_gradients_gets_its_weights_strides(tmp_path):
    assert on_two_ranks(resumes_channels_last, tmp_path) == [1, 1]


@MODELS.register_module(force=True)
class TwoNets(BaseModel):
    """Steps its parts itself, as mmagic's models do."""

    def __init__(self):
        super().__init__()
        self.first, self.second = ToyNet(), ToyNet(reverse=True)

    def forward(self):
        raise NotImplementedError

    def train_step(self, batch, wrappers):
        for name, wrapper in wrappers.items():
            wrapper.update_params(loss := getattr(self, name)(**batch)['loss'])
        return dict(loss=loss)


def resumes_separate_wrappers(folder):
    torch.distributed.init_process_group('gloo')
    member = dict(optimizer=dict(type='SGD', lr=0.02, momentum=0.9))
    settings = dict(
        launcher='pytorch',
        model=dict(type='TwoNets'),
        custom_hooks=[dict(type='SafeResumeHook')],
        model_wrapper_cfg=dict(type='MMSeparateDistributedDataParallel', device_ids=None),
        optim_wrapper=dict(
            constructor='GroupedOptimWrapperConstructor', first=member, second=member
        ),
        train_dataloader=data(batch_size=2),
    )
    settings |= saving(4) | dict(train_cfg=dict(by_epoch=True, max_epochs=2))
    whole = Runner.from_cfg(config(folder, **settings)).train()
    torch.distributed.barrier()
    start = dict(resume=True, load_from=f'{folder}/iter_4.pth')
    resumed = Runner.from_cfg(config(f'{folder}/resumed', **settings, **start)).train()
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)
    TwoNets().load_state_dict(weights_of(read_checkpoint(start['load_from']), 'it'))  # as exported
    torch.distributed.barrier()


def test_a_model_whose_parts_have_their_own_ddp_resumes_exactly_on_three_ranks(tmp_path):
    statuses, output = run_ranks(3, *call(resumes_separate_wrappers, tmp_path))
    assert statuses == [0] * 3, output[-3000:]


class HangsInValidation(Hook):
    def before_val_iter(self, runner, batch_idx, data_batch=None):
        time.sleep(600 * runner.rank)


def hangs(folder):
    torch.distributed.init_process_group('gloo', timeout=datetime.timedelta(seconds=5))
    hooks = [dict(type='SafeResumeHook'), dict(type=HangsInValidation)]
    train(folder, custom_hooks=hooks, **DDP, **VALIDATION)


def test_ranks_wait_for_each_other_only_as_long_as_the_user_allows(tmp_path):
    with Job(2, *call(hangs, tmp_path)) as job:
        job.processes[0].join(120)
        assert job.processes[0].exitcode == 1
        assert '5000ms' in job.output, job.output[-3000:]
