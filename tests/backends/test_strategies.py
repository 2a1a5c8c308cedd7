"""FSDP and ZeRO from a config, on real gloo ranks. The checks are in strategy_cases.py."""

import importlib.util

import pytest
import strategy_cases
import torch
from distributed_cases import run_cases
from strategy_cases import FOR_EVERY_ENGINE, RUN, assert_same_run, first, recipe
from toy_runs import loader, write_config

from mmoptim_ext.cli import main

needs_fsdp = pytest.mark.skipif(torch.__version__ < '2.6', reason='FSDP needs a GPU on this torch')
OWN_CASES = dict(
    fsdp1=['resumes_exactly:fsdp1_grads'],
    fsdp2=['matches_ddp:fsdp2:muon', 'keeps_the_last_finite_checkpoint:fsdp2'],
)


@needs_fsdp
@pytest.mark.parametrize('engine', OWN_CASES)
def test_on_two_ranks_and_then_on_three_and_unsharded(tmp_path, engine):
    cases = [f'{case}:{engine}' for case in [*FOR_EVERY_ENGINE, 'scales_the_loss_as_ddp_does']]
    cases += [f'matches_ddp:{engine}:lamb', f'refuses:{engine}', *OWN_CASES[engine]]
    if importlib.util.find_spec('sklearn') and importlib.util.find_spec('mmcv'):
        cases.append(f'trains_the_shipped_config:{engine.removesuffix("1")}')
    run_cases(2, tmp_path, *cases, script=strategy_cases.__file__)
    resuming = [f'resumes_on_other_ranks:{other}:{engine}' for other in OWN_CASES]
    run_cases(3, tmp_path, *resuming, script=strategy_cases.__file__)

    last = tmp_path / f'matches_ddp-{engine}/own/run/epoch_2.pth'
    alone = RUN | dict(runner_type='Runner', train_dataloader=loader(6, size=36))
    path = write_config(tmp_path / 'alone.py', optim_wrapper=recipe(engine), **alone)
    assert main(['train', path, '--resume', str(first(last))]) == 0
    assert_same_run(tmp_path / 'run/epoch_2.pth', last, 1e-5)


def test_our_zero_does_as_ddp_does(tmp_path):
    """distributed_cases.py has its other cases."""
    cases = 'matches_ddp', 'follows_a_changed_config', 'skips_bad_updates', 'saves_on_a_signal'
    cases = [f'{case}:ddp_zero' for case in (*cases, 'ranks_make_the_same_calls')]
    run_cases(2, tmp_path, *cases, script=strategy_cases.__file__)


@needs_fsdp
def test_sharding_needs_a_launcher(tmp_path, capsys):
    path = write_config(tmp_path / 'c.py', strategy=dict(type='FSDP2Strategy'), **RUN)
    assert main(['train', path]) == 2
    assert 'FSDP2Strategy needs a launcher' in capsys.readouterr().err
