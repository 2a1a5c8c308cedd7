"""`compile=...` in a Runner's config, which compiles all of `train_step`, the update included."""

import pytest
import torch
import torch._dynamo
from mmengine.hooks import Hook
from mmengine.registry import MODELS
from torch import nn
from toy_runs import ToyNet, assert_same_weights, by_iteration, make_runner, optim, train

from mmoptim_ext import FastLamb

CLIP = dict(clip_grad=dict(max_norm=0.5))
AUTOCAST = dict(type='AutocastOptimWrapper', accumulative_counts=2, **CLIP)
SCHEDULERS = [
    dict(type='WarmupAnnealingLR', warmup=2, by_epoch=False),
    dict(type='AnnealingWeightDecay', final_weight_decay=0.4, by_epoch=False),
]


def optimizer(name, **options):
    return dict(type=name, lr=0.01, weight_decay=0.1, **options)


CASES = {
    'adamw': optim(optimizer=optimizer('AdamW'), wrapper=CLIP),
    'lamb-autocast': optim(optimizer=optimizer('FastLamb'), wrapper=AUTOCAST),
    'muon': optim(optimizer=optimizer('FastMuon')),
    'zero': optim(optimizer=optimizer('ZeroShardedOptimizer', optimizer_type='RMSprop')),
    'held': optim(rules=[dict(match='norm', freeze_until=6, freeze_stats=True)]),
}


@MODELS.register_module(force=True)
class BatchNormNet(ToyNet):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(6)


class Compilations(Hook):
    """Notes each iteration in which something was compiled."""

    def __init__(self):
        self.iterations, self.count = set(), self.total()

    def total(self):
        return torch._dynamo.utils.counters['stats']['unique_graphs']

    def after_train_iter(self, runner, **_):
        if self.count != self.total():
            self.iterations.add(runner.iter)
        self.count = self.total()


@pytest.fixture(autouse=True)
def fresh_compiler():
    yield
    torch._dynamo.reset()


@pytest.mark.parametrize('case', CASES)
def test_the_weights_are_the_same_and_compiling_stops(case, tmp_path):
    settings = dict(
        model=dict(type='BatchNormNet'),
        optim_wrapper=CASES[case],
        param_scheduler=SCHEDULERS,
        **by_iteration(10),
    )
    plain = train(tmp_path, **settings)
    compiled = make_runner(tmp_path, compile=dict(backend='eager'), **settings)
    compiled.register_hook(compilations := Compilations())
    compiled.train()
    assert_same_weights(compiled, plain)
    assert len({lrs['head.weight'] for lrs in compiled.recorder.lr}) > 5
    # MMEngine's own count makes it compile the second iteration, or the second accumulation.
    allowed = {0, 1} | {'lamb-autocast': {2, 3}, 'held': {6}}.get(case, set())
    assert {0} <= compilations.iterations <= allowed


def test_a_script_may_compile_the_step_of_lamb():
    weight = nn.Parameter(torch.tensor([3.0, 4.0]))
    weight.grad = torch.tensor([1.0, 0.0])
    lamb = FastLamb([weight], lr=0.1, weight_decay=0)
    torch.compile(lambda: lamb.step(), backend='aot_eager')()
    assert weight.tolist() == pytest.approx([2.5, 4.0])
