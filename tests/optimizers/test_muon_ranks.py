"""FastMuon on real gloo ranks. Each test starts this file on them, and names the cases to run."""

import copy
import datetime
import sys
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from processes import run_ranks
from test_muon import by_pieces, error
from torch import nn
from toy_runs import Messages, ToyNet, assert_same_weights, build, update

from mmoptim_ext import ConfigError, FastMuon, ZeroShardedOptimizer
from mmoptim_ext.kernels import muon

MUON = dict(type='FastMuon', lr=0.01, weight_decay=0.1)
CLIP = dict(clip_grad=dict(max_norm=0.5))
needs_fsdp = pytest.mark.skipif(torch.__version__ < '2.6', reason='FSDP needs a GPU on this torch')


PIECES = [
    ((9, 5), dict(split=3)),
    ((9, 5), dict(split=3, scale='spectral')),
    ((9, 5), dict(split=[5, 2, 2])),
    ((5, 9), dict(split=3, transposed=True, scale='original')),
    ((3, 4, 5), dict(stacked=True)),
    ((1, 4, 5), dict(stacked=True, split=2)),
]


def assert_pieces_follow_the_formulas(make_optimizer, shard=torch.clone):
    """Return how many matrices the ranks have orthogonalized in all."""
    torch.manual_seed(0)
    grads = [torch.randn(shape) for shape, _ in PIECES]
    weights = [nn.Parameter(shard(0 * grad)) for grad in grads]
    for weight, grad in zip(weights, grads):
        weight.grad = shard(grad)
    optimizer = make_optimizer([dict(params=[w], **own) for w, (_, own) in zip(weights, PIECES)])
    shares = shares_of(optimizer.step)
    for weight, grad, (_, own) in zip(weights, grads, PIECES):
        whole = weight.full_tensor() if hasattr(weight, 'full_tensor') else weight
        assert error(whole, by_pieces(0 * grad, grad[None], **own)) < 2e-4, own
    return sum(shares)


def shares_of(task):
    """Run `task`, and return how many matrices each rank has orthogonalized in it."""
    with mock.patch.object(muon, 'orthogonalize', wraps=muon.orthogonalize) as spy:
        task()
    shares = [None] * dist.get_world_size()
    dist.all_gather_object(shares, sum(len(call.args[0]) for call in spy.call_args_list))
    return shares


def zero_equals_unsharded():
    whole, model = ToyNet(), ToyNet()
    config = MUON | dict(type='ZeroShardedOptimizer', optimizer_type='FastMuon')
    update(whole, build(whole, 'LayerDecay', MUON, CLIP), 4)
    wrapper = build(model, 'LayerDecay', config, CLIP)
    assert sorted(shares_of(lambda: update(model, wrapper, 2))) == [2, 4]
    wrapper.optimizer.consolidate_state_dict()
    dist.broadcast_object_list(saved := [wrapper.state_dict()])
    wrapper = build(model, 'LayerDecay', config, CLIP)
    wrapper.load_state_dict(saved[0])
    update(model, wrapper, 2)
    assert_same_weights(whole, model, 1e-5)
    assert assert_pieces_follow_the_formulas(lambda g: ZeroShardedOptimizer(g, 'FastMuon')) == 17
    with Messages() as messages:  # the trial for ZeRO must not log a dtype of its own
        build(model, 'LayerDecay', config)
    assert 'orthogonalizes' not in messages.text


def fsdp2_equals_unsharded():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import Shard, distribute_tensor

    whole, model = ToyNet(width=7), ToyNet(width=7)  # the rows do not divide evenly
    mesh = init_device_mesh('cpu', (2,))
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh)
    update(whole, build(whole, 'LayerDecay', MUON, CLIP), 4)
    wrapper = build(model, 'LayerDecay', MUON, CLIP)
    assert shares_of(lambda: update(model, wrapper, 2)) == [4, 2]
    saved = copy.deepcopy(wrapper.state_dict())
    wrapper = build(model, 'LayerDecay', MUON, CLIP)
    wrapper.load_state_dict(saved)
    update(model, wrapper, 2)
    gathered = {name: value.full_tensor() for name, value in model.state_dict().items()}
    torch.testing.assert_close(gathered, dict(whole.state_dict()), rtol=0, atol=1e-5)
    shard = partial(distribute_tensor, device_mesh=mesh, placements=[Shard(0)])
    assert assert_pieces_follow_the_formulas(FastMuon, shard) == 17


def any_placement_equals_unsharded():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor

    mesh = init_device_mesh('cpu', (2, dist.get_world_size() // 2))
    shapes = [(5, 9)] * 5 + [(3, 4, 2, 2), (8, 3)]
    for places in ([Replicate(), Shard(0)], [Shard(0), Shard(1)], [Shard(0), Shard(0)]):
        torch.manual_seed(0)
        whole = [nn.Parameter(torch.randn(shape)) for shape in shapes]
        split = [nn.Parameter(distribute_tensor(w.detach().clone(), mesh, places)) for w in whole]
        for one, other in zip(whole, split):
            one.grad = torch.randn_like(one)
            other.grad = distribute_tensor(one.grad.clone(), mesh, places)
        FastMuon(whole, lr=0.1).step()
        assert sum(shares_of(FastMuon(split, lr=0.1).step)) == len(shapes)
        torch.testing.assert_close([weight.full_tensor() for weight in split], whole)
        shard = partial(distribute_tensor, device_mesh=mesh, placements=places)
        assert_pieces_follow_the_formulas(FastMuon, shard)


def fsdp1_is_refused():
    from torch.distributed.fsdp import FullyShardedDataParallel

    for original in (False, True):
        model = FullyShardedDataParallel(
            ToyNet(), use_orig_params=original, device_id=torch.device('cpu')
        )
        with pytest.raises(ConfigError, match='flat pieces'):
            FastMuon(model.parameters())
    with pytest.raises(ConfigError, match='flat pieces'):
        build(model, 'MAR', MUON)


@pytest.mark.parametrize(
    ('ranks', 'case'),
    [
        (2, 'zero_equals_unsharded'),
        pytest.param(2, 'fsdp2_equals_unsharded', marks=needs_fsdp),
        pytest.param(4, 'any_placement_equals_unsharded', marks=needs_fsdp),
        pytest.param(2, 'fsdp1_is_refused', marks=needs_fsdp),
    ],
)
def test_on_several_ranks(ranks, case):
    statuses, output = run_ranks(ranks, __file__, case, timeout=120)
    assert statuses == [0] * ranks, output[-5000:]


if __name__ == '__main__':
    dist.init_process_group('gloo', timeout=datetime.timedelta(seconds=60))
    globals()[sys.argv[1]]()
    dist.barrier()
    dist.destroy_process_group()
