"""FSDP and ZeRO from a config, on real gloo ranks. The checks are in strategy_cases.py."""

import os

import pytest
import strategy_cases
import torch
from distributed_cases import run_cases
from strategy_cases import ESSENTIAL, FURTHER, RUN, assert_same_run, first, recipe
from toy_runs import loader, write_config

from mmoptim_ext.cli import main

needs_fsdp = pytest.mark.skipif(torch.__version__ < '2.6', reason='FSDP needs a GPU on this torch')
CASES = [
    *(f'{case}:{engine}' for engine in ('fsdp1', 'fsdp2') for case in ESSENTIAL),
    'resumes_exactly:fsdp1',
    'resumes_exactly:fsdp2_bf16',
    'keeps_unfinished_gradients:fsdp1',
    'refuses:fsdp1',
    'opens_what_the_stock_fsdp_strategy_wrote',
    'keeps_the_stock_strategys_last_finite_folder',
    'advises_the_stock_strategy:fsdp1',
    'refuses:fsdp2',
    'keeps_the_mark_for_no_decay',
    'matches_ddp:fsdp1:lamb',
    'keeps_the_last_finite_checkpoint:fsdp2',
]
if os.environ.get('ALL_BACKEND_CASES'):  # scripts/test_deepspeed.sh sets this
    CASES += [
        *(f'{case}:ddp_zero' for case in (*ESSENTIAL, 'follows_a_changed_config')),
        *(
            f'{case}:{engine}'
            for engine in ('fsdp1', 'fsdp2')
            for case in (*FURTHER, 'scales_the_loss_as_ddp_does')
        ),
        'keeps_unfinished_gradients:fsdp2',
        'matches_ddp:fsdp1:adagrad',
        'matches_ddp:fsdp2:lamb',
        'matches_ddp:fsdp2:muon',
        'trains_the_shipped_config:fsdp',
        'trains_the_shipped_config:fsdp2',
    ]


@needs_fsdp
def test_on_two_ranks_and_then_on_three_and_unsharded(tmp_path):
    run_cases(2, tmp_path, *CASES, script=strategy_cases.__file__, timeout=600)
    crossed = 'resumes_on_other_ranks:fsdp1:fsdp2', 'resumes_on_other_ranks:fsdp2:fsdp1'
    run_cases(3, tmp_path, *crossed, script=strategy_cases.__file__)

    last = tmp_path / 'matches_ddp-fsdp2/own/run/epoch_2.pth'
    alone = RUN | dict(runner_type='Runner', train_dataloader=loader(6, size=36))
    path = write_config(tmp_path / 'alone.py', optim_wrapper=recipe('fsdp2'), **alone)
    assert main(['train', path, '--resume', str(first(last))]) == 0
    assert_same_run(tmp_path / 'run/epoch_2.pth', last, 1e-5)


@needs_fsdp
def test_sharding_needs_a_launcher(tmp_path, capsys):
    path = write_config(tmp_path / 'c.py', strategy=dict(type='FSDP2Strategy'), **RUN)
    assert main(['train', path]) == 2
    assert 'FSDP2Strategy needs a launcher' in capsys.readouterr().err
