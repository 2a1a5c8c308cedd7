"""What saving and loading cost each rank under ZeRO. As a script, this file is one rank."""

import datetime
import math
import sys
import tracemalloc
from pathlib import Path

import torch
import torch.distributed as dist
from processes import run_ranks
from torch import nn
from toy_runs import build, make_runner, optim, train

from mmoptim_ext import ZeroShardedOptimizer


class Counting(torch.optim.AdamW):
    """Keeps a count beside the tensors' state, as MADGRAD does."""

    def step(self, closure=None):
        self.state['count'] = dict(step=self.state['count'].get('step', 0) + 1)
        return super().step(closure)


def trained(cls, **options):
    torch.manual_seed(0)
    weights = [torch.randn(64, 64, 8, 8).to(memory_format=torch.channels_last) for _ in range(3)]
    params = [*map(nn.Parameter, [*weights, torch.ones(()), torch.ones(5).double()])]
    optimizer = cls(params, lr=0.1, **options)
    sum(param.square().sum() for param in params).backward()
    optimizer.step()
    return optimizer


def allocated(task, mapped=None):
    """Return the bytes of all tensors that `task` allocates, and the peak of Python's objects."""
    with torch.profiler.profile(profile_memory=True) as profile:
        tracemalloc.start()
        task()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == '[memory]']
    sizes = [event.nbytes() for event in events]
    return peak + sum(size for size in sizes if size > 0 and size != mapped)


def check_rank():
    plain, zero = trained(Counting), trained(ZeroShardedOptimizer, optimizer_type=Counting)
    whole, share = plain.state_dict(), 2 * 4 * 64**3
    grown = allocated(zero.consolidate_state_dict)
    if dist.get_rank():
        assert grown < share / 10
    else:
        assert grown < 2.1 * share
        state = zero.state_dict()['state']
        torch.testing.assert_close(state, whole['state'], rtol=0, atol=0, check_stride=True)
    assert allocated(lambda: zero.load_state_dict(whole)) < 1.1 * share
    assert zero.state['count'] == dict(step=1)


def check_resume(folder):
    settings = dict(
        model=dict(type='ToyNet', width=512),
        optim_wrapper=optim('Grouped', dict(type='ZeroShardedOptimizer', optimizer_type='AdamW')),
        custom_hooks=[dict(type='SafeResumeHook'), dict(type='ZeroCheckpointHook')],
        train_cfg=dict(by_epoch=True, max_epochs=1),
        launcher='pytorch',
        model_wrapper_cfg=dict(type='MMDistributedDataParallel', device_ids=None),
    )
    train(folder, **settings)
    dist.barrier()
    runner, path = make_runner(folder, **settings), folder / 'epoch_1.pth'
    runner.optim_wrapper = runner.build_optim_wrapper(runner.optim_wrapper)
    size = path.stat().st_size  # the profiler counts a mapped file as one allocation
    grown = allocated(lambda: runner.resume(str(path)), mapped=size)
    assert grown < size / 2 if dist.get_rank() else grown > size


def check_skip_on_a_rank_with_no_tensor():
    model = nn.Linear(2, 1)
    zero = dict(type='ZeroShardedOptimizer', optimizer_type='SGD', lr=1.0)
    nn.init.zeros_(model.weight)
    wrapper = build(model, 'Grouped', zero)
    for factor in 1, math.nan, 1:
        wrapper.update_params(factor * model(torch.ones(2)).sum())
    assert model.weight.tolist() == [[-2, -2]]


def test_only_the_first_rank_grows_and_by_the_state_alone(tmp_path):
    statuses, output = run_ranks(3, __file__, tmp_path)
    assert statuses == [0] * 3, output[-3000:]


if __name__ == '__main__':
    dist.init_process_group('gloo', timeout=datetime.timedelta(seconds=60))
    dist.send = dist.recv = None  # under NCCL each peer would cost a communicator
    check_rank()
    check_skip_on_a_rank_with_no_tensor()
    check_resume(Path(sys.argv[1]))
    dist.barrier()
    dist.destroy_process_group()
