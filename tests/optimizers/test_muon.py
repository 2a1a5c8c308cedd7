"""FastMuon's arithmetic and state, against the formulas in float64 and torch's own optimizers."""

import copy
import pickle
import random
from unittest import mock

import pytest
import torch
from formulas import by_pieces, by_the_formulas, error
from torch import nn

from benchmarks.step.measure import peak_megabytes
from mmoptim_ext import ConfigError, FastMuon
from mmoptim_ext.kernels import muon, newton_schulz


def run(optimizer, weights, grads):
    """`grads` has a list of gradients for each weight."""
    for step in zip(*grads):
        for weight, grad in zip(weights, step):
            weight.grad = grad.to(weight.dtype, copy=True)
        optimizer.step()


def first_update(grad, **options):
    weight = nn.Parameter(torch.zeros_like(grad))
    run(FastMuon([weight], **options), [weight], [[grad]])
    return weight.detach()


def mixed(dtype=torch.float32):
    shapes = [(6, 4), (4,), (6, 4), (3, 2, 2, 2), (1, 5)]
    weights = [nn.Parameter(torch.randn(shape).to(dtype)) for shape in shapes]
    return weights, [torch.randn(6, *shape) for shape in shapes]


def on_mixed(weights, **options):
    sides = [dict(params=weights[0:4:2] + weights[3:4]), dict(params=weights[1::3], use_muon=False)]
    return FastMuon(sides, **options)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.mark.parametrize('case', range(12))
@pytest.mark.parametrize(('dtype', 'limit'), [(torch.float32, 2e-4), (torch.float64, 1e-10)])
def test_random_groups_follow_the_formulas(case, dtype, limit, monkeypatch):
    monkeypatch.setattr(muon, '_CPU_CHUNK', 300)  # so that batches are split
    draw = random.Random(case)
    shapes = [[draw.randint(2, 14) for _ in range(draw.choice([2, 2, 3, 4]))] for _ in range(2)]
    options = [
        dict(
            lr=draw.choice([0.1, 0.02]),
            weight_decay=draw.choice([0, 0.5]),
            momentum=draw.choice([0, 0.5, 0.95]),
            nesterov=draw.random() < 0.5,
            ns_steps=draw.choice([1, 2, 5, 5, 5, 7]),
            scale=draw.choice(['adamw', 'original', 'spectral']),
        )
        for _ in range(9)
    ]
    starts = [0.01 * torch.randn(draw.choice(shapes), dtype=dtype) for _ in options]
    weights = [nn.Parameter(start.clone()) for start in starts]
    grads = [torch.randn(3, *w.shape) * 10 ** draw.uniform(-3, 3) for w in weights]
    run(FastMuon([dict(params=[w], **own) for w, own in zip(weights, options)]), weights, grads)
    for weight, start, grad, own in zip(weights, starts, grads, options):
        assert error(weight, by_the_formulas(start, grad, **own)) < limit


@pytest.mark.parametrize('shape', [(192, 192), (200, 500), (600, 288), (193, 400), (384, 390)])
def test_matrices_that_are_multiplied_in_blocks_follow_the_formulas(shape):
    grad = torch.randn(shape)
    assert error(first_update(grad, ns_dtype='float32'), by_the_formulas(0 * grad, [grad])) < 2e-5


@pytest.mark.parametrize('case', range(8))
@pytest.mark.parametrize(('dtype', 'limit'), [(torch.float32, 2e-4), (torch.float64, 1e-10)])
def test_split_and_stacked_weights_equal_separate_matrices(case, dtype, limit, monkeypatch):
    monkeypatch.setattr(muon, '_CPU_CHUNK', 100)  # so that one weight's pieces span several batches
    draw, starts, options = random.Random(case), [], []
    for _ in range(8):
        own = dict(
            split=draw.choice([1, 2, 3, [8, 2, 2], (4, 8), [1, 11]]),
            stacked=draw.random() < 0.5,
            transposed=draw.random() < 0.5,
            scale=draw.choice(['adamw', 'original', 'spectral']),
            lr=draw.choice([0.1, 0.02]),
        )
        shape = [4, 12] if own['transposed'] else [12, 4]
        shape = [3] * own['stacked'] + shape + draw.choice([[], [], [2, 2]])
        starts.append(0.01 * torch.randn(shape, dtype=dtype))
        options.append(own)
    weights = [nn.Parameter(start.clone()) for start in starts]
    grads = [torch.randn(3, *weight.shape) for weight in weights]
    run(FastMuon([dict(params=[w], **own) for w, own in zip(weights, options)]), weights, grads)
    for weight, start, grad, own in zip(weights, starts, grads, options):
        assert error(weight, by_pieces(start, grad, **own)) < limit


def test_pieces_share_a_batch_with_whole_matrices_of_their_shape():
    layouts = {(12, 4): dict(split=3), (5, 4, 4): dict(stacked=True), (4, 4): {}}
    weights = [nn.Parameter(torch.zeros(shape)) for shape in layouts]
    optimizer = FastMuon([dict(params=[w], **own) for w, own in zip(weights, layouts.values())])
    with mock.patch.object(muon, 'orthogonalize', wraps=muon.orthogonalize) as spy:
        run(optimizer, weights, [torch.randn(1, *shape) for shape in layouts])
    assert [call.args[0].shape for call in spy.call_args_list] == [(9, 4, 4)]


@pytest.mark.parametrize('ns_dtype', ['float32', 'bfloat16'])
def test_an_update_does_not_depend_on_what_else_used_the_scratch_memory(ns_dtype):
    """Sharding changes the batches. Autocast must not change the dtype either."""
    shapes = [(192, 192), (5, 9), (192, 300), (192, 192), (9, 5), (192, 300)]
    weights = [nn.Parameter(torch.zeros(shape)) for shape in shapes]
    grads = [torch.randn(2, *shape) for shape in shapes]
    with torch.autocast('cpu'):
        run(FastMuon(weights, ns_dtype=ns_dtype), weights, grads)
    for weight, grad in zip(weights, grads):
        alone = nn.Parameter(torch.zeros_like(weight))
        run(FastMuon([alone], ns_dtype=ns_dtype), [alone], [grad])
        assert error(weight, alone.detach().double()) < (1e-4 if ns_dtype == 'float32' else 0.02)


@pytest.mark.parametrize('shape', [(2, 5000), (5000, 3), (48, 48), (64, 16), (192, 288)])
@pytest.mark.parametrize('steps', [5, 12])
@pytest.mark.parametrize('ns_dtype', ['float32', 'bfloat16'])
def test_degenerate_gradients_give_bounded_updates(shape, steps, ns_dtype):
    options = dict(lr=1, scale='spectral', ns_steps=steps, ns_dtype=ns_dtype)
    assert not first_update(torch.zeros(shape), **options).any()
    rank_one = torch.randn(shape[0], 1) * torch.randn(shape[1])
    for grad in (rank_one, torch.ones(shape), 1e-30 * rank_one, 1e12 * rank_one):
        update = first_update(grad, **options) / (shape[0] / shape[1]) ** 0.5
        assert torch.linalg.matrix_norm(update, 2) < 1.4


@pytest.mark.parametrize('ns_dtype', ['float32', 'bfloat16'])
def test_random_gradients_with_one_dominant_direction_give_bounded_updates(ns_dtype):
    draw = random.Random(0)
    for _ in range(300):
        rows, columns, rank = draw.randint(2, 20), draw.randint(30, 300), draw.choice([1, 2, 8])
        left, right = torch.randn(rows, rank), torch.randn(rank, columns)
        grad = (left + draw.choice([0, 5, 100])) @ (right + draw.choice([0, 5, 100]))
        grad *= torch.rand(rows, 1) < draw.choice([0.1, 1])
        update = first_update(grad, lr=1, scale='original', ns_dtype=ns_dtype)
        assert torch.linalg.matrix_norm(update, 2) < 1.25  # the formulas reach 1.202


@pytest.mark.parametrize(('shape', 'limit'), [((64, 256), 2e-4), ((768, 192), 1e-3)])
def test_a_gradient_of_nearly_rank_eight_keeps_its_accuracy(shape, limit):
    grad = torch.randn(shape[0], 8) @ torch.randn(8, shape[1]) + 1e-3 * torch.randn(shape)
    assert error(first_update(grad, ns_dtype='float32'), by_the_formulas(0 * grad, [grad])) < limit


def test_products_of_lowered_precision_get_shorter_runs():
    x = torch.ones(1, 4, 16)
    assert newton_schulz._runs(5, x) == [5]
    torch.set_float32_matmul_precision('medium')
    try:
        assert newton_schulz._runs(5, x) == [2, 2, 1]
    finally:
        torch.set_float32_matmul_precision('highest')


@pytest.mark.parametrize('shape', [(32, 32), (24, 96), (96, 24), (128, 128), (128, 384)])
def test_bfloat16_steps_are_within_its_precision(shape):
    grad = torch.randn(shape)
    found = error(first_update(grad, ns_dtype='bfloat16'), by_the_formulas(0 * grad, [grad]))
    assert 1e-3 < found < 0.035


@pytest.mark.skipif(not hasattr(torch.optim, 'Muon'), reason='this torch has no Muon')
@pytest.mark.parametrize(('ours', 'theirs'), [('adamw', 'match_rms_adamw'), ('original', None)])
@pytest.mark.parametrize('shape', [(32, 32), (24, 96), (96, 24), (256, 128)])
def test_it_agrees_with_torchs_muon(shape, ours, theirs):
    a, b = (nn.Parameter(torch.zeros(shape)) for _ in range(2))
    grads = [torch.randn(5, *shape)]
    run(FastMuon([a], lr=0.1, weight_decay=0.1, scale=ours), [a], grads)
    run(torch.optim.Muon([b], lr=0.1, weight_decay=0.1, adjust_lr_fn=theirs), [b], grads)
    assert error(a, b.detach().double()) < 0.03


@pytest.mark.parametrize('shape', [(4, 12), (4, 12, 3, 3)])
def test_a_transposed_weight_is_updated_as_its_transpose(shape):
    grad = torch.randn(shape)
    found = first_update(grad, transposed=True, scale='spectral').transpose(0, 1)
    grad = grad.transpose(0, 1).contiguous()
    assert error(found, by_the_formulas(0 * grad, [grad], scale='spectral')) < 1e-4


def test_the_order_in_memory_does_not_matter():
    grad = torch.randn(8, 4, 3, 3)
    found = first_update(grad.to(memory_format=torch.channels_last))
    assert found.is_contiguous(memory_format=torch.channels_last)
    assert torch.equal(found, first_update(grad))


def test_the_other_groups_follow_torchs_adamw_through_the_fused_kernel():
    (ours, grads), options = mixed(), dict(lr=0.1, betas=(0.8, 0.9), eps=1e-3, weight_decay=0.2)
    theirs = copy.deepcopy(ours)
    with torch.profiler.profile() as profile:
        run(FastMuon(ours, use_muon=False, **options), ours, grads)
    run(torch.optim.AdamW(theirs, **options), theirs, grads)
    torch.testing.assert_close(ours, theirs)
    calls = sum(event.name == 'aten::_fused_adamw_' for event in profile.events())
    assert calls >= 6 or torch.__version__ < '2.4'  # which has no kernel for a CPU


def test_a_whole_model_with_no_use_muon_is_refused():
    weights, _ = mixed()
    for params in weights, [dict(params=[weight]) for weight in weights]:
        with pytest.raises(ConfigError, match='GroupedOptimWrapperConstructor'):
            FastMuon(params)


def test_a_closure_runs_and_a_tensor_with_no_gradient_is_left_alone():
    used, unused = (nn.Parameter(torch.ones(3, 3)) for _ in range(2))
    optimizer = FastMuon([used, unused])

    def closure():
        (loss := used.sum()).backward()
        return loss

    assert optimizer.step(closure) == 9
    assert (used < 1).all() and (unused == 1).all() and unused not in optimizer.state


@pytest.mark.parametrize('dtype', [torch.bfloat16, torch.float16])
def test_a_half_precision_weight_is_rounded_once(dtype):
    start, grad = torch.randn(8, 24).to(dtype), torch.randn(8, 24).to(dtype)
    weight = nn.Parameter(start.clone())
    run(FastMuon([weight], lr=0.1, weight_decay=0.03), [weight], [[grad]])
    expected = by_the_formulas(start, [grad], lr=0.1, weight_decay=0.03).to(dtype)
    assert (weight == expected).float().mean() > 0.98


@pytest.mark.parametrize('dtype', [torch.float32, torch.bfloat16])
@pytest.mark.parametrize('way', ['state_dict', 'deepcopy', 'pickle'])
def test_a_copy_goes_on_exactly_with_float32_momentum(way, dtype):
    weights, grads = mixed(dtype)
    optimizer = on_mixed(weights, lr=0.1)
    run(optimizer, weights, grads)
    if way == 'state_dict':
        other = on_mixed(copy.deepcopy(weights))
        other.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    else:
        other = (
            copy.deepcopy(optimizer) if way == 'deepcopy' else pickle.loads(pickle.dumps(optimizer))
        )
    both = [param for group in other.param_groups for param in group['params']]
    copies = [both[index] for index in (0, 3, 1, 2, 4)]
    assert other.state[copies[0]]['momentum_buffer'].dtype is torch.float32
    run(optimizer, weights, grads)
    run(other, copies, grads)
    torch.testing.assert_close(copies, weights, rtol=0, atol=0)


def test_a_tensor_that_changes_sides_starts_afresh():
    weight, grads = nn.Parameter(torch.zeros(4, 6)), [torch.randn(1, 4, 6)]
    optimizer = FastMuon([weight])
    for use_muon in (True, False, True):
        optimizer.param_groups[0]['use_muon'] = use_muon
        weight.data.zero_()
        run(optimizer, [weight], grads)
        assert torch.equal(weight, first_update(grads[0][0], use_muon=use_muon))


def test_saved_tensors_share_no_memory():
    weights, grads = mixed()
    run(optimizer := on_mixed(weights), weights, grads)
    saved = [t for state in optimizer.state_dict()['state'].values() for t in state.values()]
    assert len({t.untyped_storage().data_ptr() for t in saved}) == len(saved) == 9


@pytest.mark.skipif(torch.__version__ < '2.4', reason='the profiler has other names')
@pytest.mark.parametrize('shape', [(16, 16), (16, 64), (192, 192)])
def test_scratch_memory_is_bounded_whatever_the_depth(shape, monkeypatch):
    monkeypatch.setattr(muon, '_CPU_CHUNK', 4096)
    peaks = []
    for depth in (32, 96) if shape[0] == 16 else (2, 4):
        weights = [nn.Parameter(torch.ones(shape)) for _ in range(depth)]
        run(optimizer := FastMuon(weights), weights, torch.randn(depth, 1, *shape))
        optimizer.stepper = muon.MuonStep()  # which has no scratch yet
        peaks.append(peak_megabytes(optimizer.step) * 2**20)
    assert peaks[0] == peaks[1] < 10 * 4 * max(4096, shape[0] * shape[1])


@pytest.mark.parametrize(
    'option',
    [
        dict(lr=-1),
        dict(betas=(0.9, 1)),
        dict(eps=float('nan')),
        dict(momentum=1),
        dict(nesterov='False'),
        dict(ns_steps=0),
        dict(ns_steps=2.5),
        dict(scale='rms'),
        dict(scale=0.2),
        dict(use_muon='yes'),
        dict(ns_dtype='half'),
        dict(split=0),
        dict(split=3),
        dict(split=[1, 2]),
        dict(split=[]),
        dict(split='qkv'),
        dict(stacked=True),
        dict(split_fused='yes'),
    ],
    ids=str,
)
def test_a_bad_option_is_refused_by_name(option):
    weight = nn.Parameter(torch.ones(2, 2))
    with pytest.raises(ConfigError, match=next(iter(option))):
        FastMuon([weight], **option)
    with pytest.raises(ConfigError, match=next(iter(option))):
        FastMuon([dict(params=[weight], **option)])


def test_a_sparse_gradient_is_refused():
    weight = nn.Parameter(torch.ones(2, 2))
    weight.grad = torch.eye(2).to_sparse()
    with pytest.raises(ConfigError, match='sparse'):
        FastMuon([weight]).step()


@pytest.mark.parametrize('shown', [slice(0, 1), slice(1, 2), slice(0, 2)])
@pytest.mark.parametrize('use_muon', [True, None])
def test_flat_pieces_put_in_as_deepspeed_does_are_refused_before_any_update(shown, use_muon):
    layer = nn.Linear(4, 4)
    optimizer = FastMuon(
        [dict(params=[layer.bias], use_muon=False), dict(params=[layer.weight], use_muon=use_muon)]
    )
    pieces = [torch.ones(2, requires_grad=True), torch.ones(8, requires_grad=True)]
    for group, piece in zip(optimizer.param_groups, pieces):
        group['params'], piece.grad = [piece], torch.ones_like(piece)
    optimizer.param_groups = optimizer.param_groups[shown]
    with pytest.raises(ConfigError, match='DeepSpeed'):
        optimizer.step()
    assert all((piece == 1).all() for piece in pieces)
