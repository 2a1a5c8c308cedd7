"""FastEMAHook on real gloo ranks. The checks are in ema_cases.py."""

import ema_cases
import torch
from distributed_cases import run_cases


def test_on_two_ranks(tmp_path):
    engines = ['ddp_zero', 'fsdp1', 'fsdp2'] if torch.__version__ >= '2.6' else ['ddp_zero']
    cases = [f'averages_as_ddp_does:{engine}' for engine in engines]
    cases += ['equals_the_stock_hook', 'gathers_for_a_save_in_a_plain_script']
    cases += ['refuses_the_stock_hook:ddp:FlexibleRunner']
    cases += [f'refuses_the_stock_hook:{engine}:sharded' for engine in engines[1:]]
    run_cases(2, tmp_path, *cases, script=ema_cases.__file__)
