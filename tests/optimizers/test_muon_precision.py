"""The default dtype of FastMuon's Newton-Schulz steps, on CPUs that the tests make up."""

import pytest
import torch
from test_muon import by_the_formulas, error, run
from torch import nn
from toy_runs import Messages, assert_same_weights, log_of, optim, train

from mmoptim_ext import FastMuon

CPUS = {
    'zen4': dict(cpu_name='AMD EPYC', avx512_bf16=True),
    'zen3': dict(cpu_name='AMD EPYC', avx512_bf16=False),
    'xeon': dict(cpu_name='Intel Xeon', avx512_bf16=True),
    'unknown': {},
}


@pytest.fixture
def use_cpu(monkeypatch):
    def use(name):
        monkeypatch.setattr(torch.cpu, 'get_capabilities', lambda: CPUS[name], raising=False)

    return use


@pytest.mark.skipif(not hasattr(torch.cpu, 'get_capabilities'), reason='this torch cannot say')
def test_torch_reports_the_features_that_the_choice_reads():
    features = torch.cpu.get_capabilities()
    assert isinstance(features['cpu_name'], str)
    assert 'avx512_bf16' in features or features['architecture'] != 'x86_64'


@pytest.mark.parametrize(
    ('cpu', 'shape', 'dtype', 'chosen'),
    [
        ('zen4', (2, 128, 200), 'float32', 'bfloat16'),
        ('zen4', (16, 64, 64), 'float32', 'bfloat16'),
        ('zen4', (4, 192, 64), 'float32', 'float32'),
        ('zen4', (2, 128, 200), 'float64', 'float64'),
        ('zen3', (2, 128, 200), 'float32', 'float32'),
        ('xeon', (2, 128, 200), 'float32', 'float32'),
        ('unknown', (2, 128, 200), 'float32', 'float32'),
    ],
)
def test_bfloat16_is_chosen_only_where_it_is_known_to_be_faster(cpu, shape, dtype, chosen, use_cpu):
    use_cpu(cpu)
    torch.manual_seed(0)
    grads = torch.randn(shape, dtype=getattr(torch, dtype))
    weights = [nn.Parameter(0 * grad) for grad in grads]
    with Messages() as messages:
        run(FastMuon(weights), weights, grads[:, None])
    assert f'matrices: {shape[0]} in torch.{chosen}.' in messages.text
    low, high = dict(bfloat16=(1e-3, 0.05), float32=(1e-8, 1e-4), float64=(0, 1e-10))[chosen]
    assert low <= error(weights[0], by_the_formulas(0 * grads[0], grads[:1])) < high


@pytest.mark.parametrize(
    'sharded', [{}, dict(type='ZeroShardedOptimizer', optimizer_type='FastMuon')]
)
@pytest.mark.parametrize(
    ('first', 'second', 'before', 'after'),
    [
        ('zen4', 'xeon', 'bfloat16', 'bfloat16'),
        ('xeon', 'zen4', 'float32', 'float32'),
        ('zen4', 'zen3', 'bfloat16', 'float32'),
    ],
)
def test_a_resume_keeps_the_dtype_if_the_new_cpu_has_it(
    first, second, before, after, sharded, use_cpu, tmp_path
):
    settings = dict(
        model=dict(type='ToyNet', width=128),
        optim_wrapper=optim(optimizer=dict(type='FastMuon', lr=0.01) | sharded),
        train_cfg=dict(by_epoch=True, max_epochs=2),
    )
    use_cpu(first)
    whole = train(tmp_path / 'whole', **settings)
    use_cpu(second)
    resumed = train(tmp_path / 'resumed', tmp_path / 'whole/epoch_1.pth', **settings)
    assert log_of(whole).count('orthogonalizes') == 1
    assert f'3 in torch.{before}' in log_of(whole) and f'3 in torch.{after}' in log_of(resumed)
    if before == after:
        assert_same_weights(whole, resumed)
