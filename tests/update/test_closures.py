"""`step(closure)` makes its gradients inside the step. Plain torch is the oracle."""

import math

import pytest
import torch
from mmengine.registry import OPTIMIZERS
from toy_runs import NormNet, ToyData, ToyNet, assert_same_weights, build

OPTIMIZER_CFGS = [
    dict(type='AdamW', lr=0.01),
    dict(type='FastLamb', lr=0.01),
    dict(type='LBFGS', lr=0.1, max_iter=2),
    dict(type='ZeroShardedOptimizer', optimizer_type='SGD', lr=0.01, momentum=0.9),
]
CALLERS = dict(
    wrapper=lambda wrapper, closure: wrapper.step(closure=closure),
    optimizer=lambda wrapper, closure: wrapper.optimizer.step(closure),
)


def closure_of(model, factor=1, held=()):
    def closure():
        model.zero_grad()
        batch = torch.utils.data.default_collate(list(ToyData(4)))
        loss = factor * model(**batch)['loss']
        loss.backward()
        for param in held:
            param.grad = None
        return loss

    return closure


@pytest.mark.parametrize('caller', CALLERS)
@pytest.mark.parametrize('optimizer', OPTIMIZER_CFGS[:2] + OPTIMIZER_CFGS[3:])
def test_freeze_until_holds_a_closures_gradients(optimizer, caller):
    model, expected = ToyNet(), ToyNet()
    wrapper = build(model, 'Grouped', optimizer, rules=[dict(match='embed', freeze_until=2)])
    plain = OPTIMIZERS.build(optimizer | dict(params=list(expected.parameters())))
    for step in range(4):
        CALLERS[caller](wrapper, closure_of(model))
        plain.step(closure_of(expected, held=list(expected.embed.parameters()) if step < 2 else ()))
        assert torch.equal(model.embed.weight, ToyNet().embed.weight) == (step < 2)
    assert_same_weights(model, expected, 1e-6)


@pytest.mark.parametrize('caller', CALLERS)
@pytest.mark.parametrize('optimizer', OPTIMIZER_CFGS)
@pytest.mark.parametrize(
    'options', [dict(skip_bad_updates=True), dict(clip_grad=dict(max_norm=1e6))]
)
def test_a_closures_bad_gradients_leave_no_trace(optimizer, caller, options):
    model, expected = NormNet(), NormNet()
    wrapper = build(model, 'Grouped', optimizer, options)
    for factor in (1, math.nan, 1):
        CALLERS[caller](wrapper, closure_of(model, factor))
    plain = OPTIMIZERS.build(optimizer | dict(params=list(expected.parameters())))
    for _ in range(2):
        plain.step(closure_of(expected))
    assert wrapper.state_dict()['mmoptim_ext']['parts']['guard']['skipped'] == 1
    assert_same_weights(model, expected, 1e-5)


def test_spikes_are_judged_by_the_closures_gradients_alone():
    model = ToyNet()
    guard = dict(skip_bad_updates=dict(spike_sigmas=6))
    wrapper = build(model, 'Grouped', dict(type='SGD', lr=1e-6), guard)
    for factor in [1] * 12 + [2, 1]:
        wrapper.zero_grad()
        wrapper.step(closure=closure_of(model, factor))
    assert wrapper.state_dict()['mmoptim_ext']['parts']['guard']['skipped'] == 1
