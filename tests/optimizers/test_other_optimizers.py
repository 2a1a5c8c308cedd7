"""Other people's optimizers train, save, resume and shard. docs/optimizers.md has the table.

Run as a script, this file is one rank of the sharded runs.
"""

import datetime
import importlib
import importlib.util
import sys
import traceback
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from mmengine.model import BaseModel
from mmengine.registry import MODELS, OPTIMIZERS
from processes import run_ranks
from torch import nn
from toy_runs import ToyData, assert_same_weights, loader, optim, train

from mmoptim_ext import ConfigError

TORCH = [name for name, cls in vars(torch.optim).items() if isinstance(cls, type)]
CASES = {f'torch.optim.{name}': dict(lr=0.01) for name in TORCH if name != 'Optimizer'} | {
    'torch.optim.LBFGS': dict(lr=0.1, max_iter=2),
    'torch.optim.SGD': dict(lr=0.01, momentum=0.9),
    'optimi.AdamW': dict(lr=1e-3),
    'bitsandbytes.optim.AdamW8bit': dict(lr=0.01, min_8bit_size=16),
    'schedulefree.AdamWScheduleFree': dict(lr=0.01),
    'prodigyopt.Prodigy': dict(lr=1.0, d0=1e-3),
    'timm.optim.Muon': dict(lr=0.01),
    'timm.optim.Lamb': dict(lr=0.01),
}
INSTALLED = [case for case in CASES if importlib.util.find_spec(case.partition('.')[0])]
#: These keep a statistic over all tensors: a history, a step size, the gradients' norm.
COUPLED = {'torch.optim.LBFGS', 'prodigyopt.Prodigy', 'timm.optim.Lamb'}


@MODELS.register_module(force=True)
class Matrices(BaseModel):
    """torch's Muon takes nothing else, and SparseAdam only sparse gradients."""

    def __init__(self, case):
        super().__init__()
        torch.manual_seed(0)
        self.tables = nn.ModuleList(
            nn.Embedding(4, width, sparse='Sparse' in case) for width in (8, 6, 2)
        ).to(torch.bfloat16 if 'optimi.' in case else torch.float32)
        self.needs_closure = 'LBFGS' in case

    def forward(self, inputs, target, mode='loss'):
        rows = torch.cat([table(torch.arange(4)) for table in self.tables], 1).float()
        return {'loss': ((inputs @ rows).tanh().sum(1) - target).square().mean()}

    def train_step(self, data, optim_wrapper):
        if not self.needs_closure:
            return super().train_step(data, optim_wrapper)
        optim_wrapper.step(closure=lambda: self.fresh_gradients(data))
        return {}

    def fresh_gradients(self, data):
        self.zero_grad()
        (loss := self(**data)['loss']).backward()
        return loss


def optimizer_class(case):
    module, _, name = case.rpartition('.')
    return getattr(importlib.import_module(module), name)


def run(case, folder, resume_from=None, sharded=False):
    """Two epochs of two updates. Each batch has the same 12 samples on one rank as on two."""
    OPTIMIZERS.register_module('Other', force=True, module=optimizer_class(case))
    kind = dict(type='ZeroShardedOptimizer', optimizer_type='Other') if sharded else {}
    settings = dict(
        model=dict(type='Matrices', case=case),
        optim_wrapper=optim('Grouped', dict(type='Other', **CASES[case]) | kind),
        train_dataloader=loader(6 if dist.is_initialized() else 12, shuffle=False),
        train_cfg=dict(by_epoch=True, max_epochs=2),
        custom_hooks=[dict(type='SafeResumeHook'), dict(type='ZeroCheckpointHook')],
    )
    if dist.is_initialized():
        wrapper = dict(type='MMDistributedDataParallel', device_ids=None)
        settings |= dict(launcher='pytorch', model_wrapper_cfg=wrapper)
    runner = train(folder, resume_from, **settings)
    if dist.is_initialized():
        dist.barrier()
    return runner


def plain_loop(case):
    model = Matrices(case)
    optimizer = optimizer_class(case)(model.parameters(), **CASES[case])
    getattr(optimizer, 'train', list)()
    for batch in [*torch.utils.data.DataLoader(ToyData(), 12)] * 2:
        optimizer.step(lambda batch=batch: torch.enable_grad()(model.fresh_gradients)(batch))
    getattr(optimizer, 'eval', list)()
    return model


def shard(case, folder):
    if case in COUPLED:
        with pytest.raises(ConfigError, match='statistic over all tensors'):
            run(case, folder, sharded=True)
        return
    plain = run(case, folder / 'plain')
    assert_same_weights(run(case, folder / 'a', sharded=True), plain)
    assert_same_weights(folder / 'a/epoch_1.pth', folder / 'plain/epoch_1.pth')
    assert_same_weights(run(case, folder / 'b', folder / 'a/epoch_1.pth', sharded=True), plain)


@pytest.fixture(scope='module')
def sharded_runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp('sharded')
    return folder, run_ranks(2, __file__, folder)[1]


@pytest.mark.parametrize('case', CASES)
def test_it_trains_saves_resumes_and_shards(case, tmp_path, sharded_runs):
    if case not in INSTALLED:
        pytest.skip('not installed')
    whole = run(case, tmp_path / 'a')
    assert not torch.equal(whole.model.tables[0].weight, Matrices(case).tables[0].weight)
    assert_same_weights(tmp_path / 'a/epoch_2.pth', plain_loop(case), 1e-6)
    assert_same_weights(run(case, tmp_path / 'b', tmp_path / 'a/epoch_1.pth'), whole)

    folder, output = sharded_runs
    verdicts = [path.read_text() for path in folder.glob(f'{case}.rank*')]
    assert verdicts == ['passed'] * 2, ''.join(verdicts) or output[-2000:]


if __name__ == '__main__':
    dist.init_process_group('gloo', timeout=datetime.timedelta(seconds=60))
    for name in INSTALLED:
        verdict = 'passed'
        try:
            shard(name, Path(sys.argv[1], name))
        except Exception:
            verdict = traceback.format_exc()
        Path(sys.argv[1], f'{name}.rank{dist.get_rank()}').write_text(verdict)
    dist.barrier()  # as our commands do, so that no collective is still running
    dist.destroy_process_group()
