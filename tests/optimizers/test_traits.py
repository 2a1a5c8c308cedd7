"""Which optimizers may be given pieces of tensors goes by what they declare or do."""

import pytest
import torch
from mmengine.optim import OptimWrapper
from toy_runs import build

from mmoptim_ext import ConfigError, FastLamb, FastMuon, ZeroShardedOptimizer
from mmoptim_ext.compat.strategies import DeepSpeedOptimWrapper
from mmoptim_ext.optimizers.traits import require_elementwise
from mmoptim_ext.update.engines import engine_of


class MyLamb(FastLamb):
    pass


class ScalarsAdamW(torch.optim.AdamW):
    pass


class Normalized(torch.optim.SGD):
    """Inherits from an elementwise optimizer, but is not one."""

    def step(self, closure=None):
        for param in self.param_groups[0]['params']:
            param.grad /= param.grad.norm()
        return super().step()


class Vouched(Normalized):
    works_under = ('FSDP2',)


def accepts(cls, engine, **options):
    optimizer = cls([torch.nn.Parameter(torch.ones(2, 2))], **options)
    try:
        require_elementwise(optimizer, dict(type=cls, **options), engine)
    except ConfigError as error:
        assert f'{cls.__name__} needs whole tensors, but {engine}' in str(error)
        return False
    return True


@pytest.mark.parametrize(
    ('cls', 'engines'),
    [
        (MyLamb, ['FSDP1', 'FSDP2']),
        (FastMuon, ['FSDP2']),
        (ScalarsAdamW, ['FSDP1', 'FSDP2', 'DeepSpeed']),
        (Normalized, []),
        (Vouched, ['FSDP2']),
        (torch.optim.LBFGS, []),
    ],
)
def test_traits_are_inherited_or_tried(cls, engines):
    verdicts = {e: accepts(cls, e, lr=1e-7) for e in ('FSDP1', 'FSDP2', 'DeepSpeed')}
    assert verdicts == {engine: engine in engines for engine in verdicts}


@pytest.mark.parametrize(
    'path',
    [
        *('torch.optim.Adafactor', 'torch.optim.Muon', 'prodigyopt.Prodigy'),
        *(f'timm.optim.{n}' for n in ('Adafactor', 'AdamP', 'Lamb', 'Lars', 'NvNovoGrad', 'SGDP')),
    ],
)
def test_a_new_name_hides_nothing(path):
    module, _, name = path.rpartition('.')
    cls = getattr(pytest.importorskip(module), name, None) or pytest.skip('not in this torch')
    assert accepts(type('Renamed', (cls,), {}), 'FSDP2', lr=1e-6) is False


def test_zero_is_refused_without_a_trial():
    assert accepts(ZeroShardedOptimizer, 'DeepSpeed', optimizer_type='AdamW') is False


def test_an_optimizer_that_cannot_be_tried_is_refused_until_it_declares_the_answer():
    optimizer = torch.optim.SparseAdam([torch.nn.Parameter(torch.ones(2, 2))])
    with pytest.raises(ConfigError, match=r"set `works_under = \('FSDP1',\)`"):
        require_elementwise(optimizer, dict(type=type(optimizer)), 'FSDP1')
    assert accepts(type('Mine', (type(optimizer),), dict(works_under=('FSDP1',))), 'FSDP1')


def test_an_engine_is_known_by_its_wrappers_class():
    optimizer = torch.optim.SGD([torch.nn.Parameter(torch.ones(1))], lr=1)
    assert engine_of(type('Mine', (DeepSpeedOptimWrapper,), {})(optimizer)) == 'DeepSpeed'
    assert engine_of(type('NoDeepSpeedWrapper', (OptimWrapper,), {})(optimizer)) is None


def test_an_optimizer_that_makes_its_own_groups_is_refused_with_the_reason():
    class OwnGroups(torch.optim.SGD):
        def __init__(self, params, lr):
            super().__init__([dict(params=[p]) for p in params if p.requires_grad], lr)

    with pytest.raises(ConfigError, match='OwnGroups takes tensors but not groups'):
        build(None, 'Grouped', dict(type=OwnGroups, lr=0.1))


def test_under_the_stock_wrapper_an_optimizer_is_judged_though_its_groups_are_empty():
    """DeepSpeed's ZeRO-3 empties them between steps."""

    def emptied(optimizer):
        wrapper = build(None, 'MAR', optimizer, dict(type='DeepSpeedOptimWrapper'))
        for group in wrapper.optimizer.param_groups:
            group['params'] = []
        return wrapper

    assert emptied(dict(type='AdamW', lr=0.25)).get_lr()['lr'][0] == 0.25
    with pytest.raises(ValueError, match='Normalized needs whole tensors, but DeepSpeed'):
        emptied(dict(type=Normalized, lr=0.25)).get_lr()
