"""Real gloo ranks on 127.0.0.1. The checks themselves are in distributed_cases.py."""

import subprocess
import sys

import distributed_cases
import pytest
import torch
from distributed_cases import run_cases
from processes import ROOT, child_env, free_port, run_ranks
from toy_runs import assert_same_weights, optim, write_config

CASES = [
    'ddp_matches_one_process',
    'freezing_discards_where_ddp_cannot_be_rebuilt',
    'each_rank_resumes_its_own_random_state',
    'zero_matches_unsharded',
    'zero_halves_the_state',
    'zero_never_saves_stale_state',
    'flexible_runner_trains_through_the_command',
]
FSDP_CASES = [
    'fsdp1_matches_unsharded',
    'fsdp1_without_original_tensors_is_refused',
    'fsdp1_takes_several_optimizers',
    'fsdp2_matches_unsharded',
    'fsdp2_resumes_its_shards',
]
ZERO = optim(optimizer=distributed_cases.sharded(distributed_cases.OPTIMIZERS['adamw']))


def test_ddp_and_zero_on_two_ranks_and_then_on_three_and_one(tmp_path):
    run_cases(2, tmp_path, *CASES)
    run_cases(3, tmp_path, 'zero_resumes_from_two_ranks', 'a_released_stem_is_averaged_and_resumes')
    distributed_cases.zero_resumes_from_two_ranks(tmp_path / 'alone')


@pytest.mark.skipif(torch.__version__ < '2.6', reason='FSDP needs a GPU on this torch')
def test_fsdp(tmp_path):
    run_cases(2, tmp_path, *FSDP_CASES)


def test_zero_without_its_hook_is_an_error_and_not_a_hang(tmp_path):
    script = (
        'import sys, torch, distributed_cases as cases;'
        'torch.distributed.init_process_group("gloo");'
        f'cases.run(sys.argv[1], custom_hooks=[], optim_wrapper={ZERO!r})'
    )
    statuses, output = run_ranks(2, '-c', script, tmp_path, timeout=120)
    assert 0 not in statuses
    assert "Add dict(type='ZeroCheckpointHook')" in output


def test_dist_train_joins_two_nodes(tmp_path):
    path = write_config(tmp_path / 'c.py', optim_wrapper=ZERO)
    shared = dict(PYTHON=sys.executable, PORT=free_port(), NNODES='2', CUDA_VISIBLE_DEVICES='')
    nodes = [
        subprocess.Popen(
            [ROOT / 'tools/dist_train.sh', path, '1', '--cfg-options', 'train_cfg.max_epochs=2'],
            env=child_env(NODE_RANK=str(node), **shared),
        )
        for node in range(2)
    ]
    try:
        assert [node.wait(180) for node in nodes] == [0, 0]
    finally:
        for node in nodes:
            node.terminate()
    alone = distributed_cases.run(
        tmp_path / 'alone',
        train_dataloader=distributed_cases.loader(8),
        train_cfg=dict(by_epoch=True, max_epochs=2),
        param_scheduler=None,
    )
    assert_same_weights(alone, tmp_path / 'run/epoch_2.pth', 1e-5)
