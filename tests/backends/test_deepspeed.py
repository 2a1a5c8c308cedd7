"""DeepSpeed. scripts/test_deepspeed.sh runs the cases that need the real one, on the CPU."""

import importlib.util
from types import SimpleNamespace

import ema_cases
import pytest
import strategy_cases
import torch
from distributed_cases import OPTIMIZERS, run_cases
from mmengine.config import Config
from strategy_cases import ESSENTIAL, FURTHER
from toy_runs import ToyNet, build

from mmoptim_ext import FastEMAHook
from mmoptim_ext.cli import runners
from mmoptim_ext.compat import strategies

needs_deepspeed = pytest.mark.skipif(
    not importlib.util.find_spec('deepspeed'), reason='needs deepspeed'
)
OWN_CASES = dict(
    zero2=[
        'refuses:zero2',
        'matches_ddp:zero1:sgd',
        'offloads:zero2:1',
        'stock_strategy_refuses_lamb:zero2',
        'advises_the_stock_strategy:zero2',
    ],
    zero3=['offloads:zero3:0.5'],
)


@needs_deepspeed
@pytest.mark.parametrize('engine', OWN_CASES)
def test_on_two_ranks_and_then_on_three(tmp_path, engine):
    own = 'takes_deepspeeds_own_keys', 'resumes_the_stock_strategys_folder'
    cases = [
        f'{case}:{engine}'
        for case in [*ESSENTIAL, *FURTHER, *own, 'resumes_exactly', 'resumes_exactly_in_float16']
    ]
    cases += [f'matches_ddp:{engine}:adagrad']
    cases += [f'resumes_exactly:{engine}_bf16', f'trains_the_shipped_config:deepspeed_{engine}']
    options = dict(script=strategy_cases.__file__, DS_ACCELERATOR='cpu', TORCHDYNAMO_DISABLE='1')
    # The first run compiles DeepSpeed's CPU kernels.
    run_cases(2, tmp_path, *cases, *OWN_CASES[engine], timeout=1200, **options)
    run_cases(2, tmp_path, f'is_refused:{engine}', **options | dict(script=ema_cases.__file__))
    resuming = [f'resumes_on_other_ranks:{other}:{engine}' for other in (*OWN_CASES, 'ddp')]
    run_cases(3, tmp_path, *resuming, **options)


def test_zero_3_shapes_come_from_ds_shape():
    model = ToyNet()
    expected = [group['param_names'] for group in build(model, 'MAR').optimizer.param_groups]
    for param in model.parameters():
        param.ds_shape, param.data = param.shape, param.data.new_empty(0)
    assert [g['param_names'] for g in build(model, 'MAR').optimizer.param_groups] == expected


@pytest.mark.parametrize(
    ('engine', 'wrapper'),
    [('DeepSpeed', 'DeepSpeedOptimWrapper'), ('ColossalAI', 'ColossalAIOptimWrapper')],
)
def test_freeze_until_is_refused(engine, wrapper):
    with pytest.raises(ValueError, match=f'freeze_until cannot work under {engine}'):
        build(None, 'MAR', None, dict(type=wrapper), rules=[dict(match='head', freeze_until=1)])


def test_the_weight_average_is_refused():
    wrapper = build(None, 'MAR', None, dict(type='DeepSpeedOptimWrapper'))
    with pytest.raises(ValueError, match='FastEMAHook cannot work under DeepSpeed'):
        FastEMAHook().before_train(SimpleNamespace(optim_wrapper=wrapper, max_iters=1))


def test_under_the_stock_wrapper_groups_can_join_a_nameless_optimizer():
    """Partial offload does that."""
    wrapper = build(None, 'MAR', None, dict(type='DeepSpeedOptimWrapper'))
    backup = torch.optim.AdamW([torch.nn.Parameter(torch.ones(1))])
    backup.add_param_group(wrapper.optimizer.param_groups[1])
    assert backup.param_groups[1]['weight_decay'] == 0.1


def test_under_the_stock_wrapper_lamb_is_refused_once_its_tensors_are_flat():
    wrapper = build(None, 'MAR', OPTIMIZERS['lamb'], dict(type='DeepSpeedOptimWrapper'))
    for group in wrapper.optimizer.param_groups:
        group['params'] = [torch.nn.utils.parameters_to_vector(group['params']).detach()]
    with pytest.raises(ValueError, match='FastLamb needs whole tensors, but DeepSpeed'):
        wrapper.get_lr()


class DeepSpeedStrategy(strategies.DeepSpeedStrategy):
    """xtuner has such a namesake."""


@pytest.mark.parametrize(
    ('named', 'runs'),
    [
        ('DeepSpeedStrategy', 'SafeDeepSpeedStrategy'),
        (strategies.DeepSpeedStrategy, 'SafeDeepSpeedStrategy'),
        ('FSDPStrategy', 'SafeFSDPStrategy'),
        ('mmengine.DeepSpeedStrategy', 'mmengine.DeepSpeedStrategy'),
        (DeepSpeedStrategy, DeepSpeedStrategy),
    ],
)
def test_our_subclass_takes_the_place_of_mmengines_strategy_alone(named, runs):
    cfg = Config(dict(runner_type='FlexibleRunner', strategy=dict(type=named)))
    runners._mend_strategy(cfg)
    assert cfg.strategy.type == runs
