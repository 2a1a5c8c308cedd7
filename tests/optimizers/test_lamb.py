"""FastLamb against steps worked by hand, the formula in float64, and timm."""

import copy
import io
import math

import pytest
import torch
from formulas import Formula
from mmengine.registry import OPTIMIZERS
from torch import nn

from mmoptim_ext import ConfigError, FastLamb
from mmoptim_ext.kernels import steps, torch_ops

needs_kernels = pytest.mark.skipif(
    not hasattr(torch, '_fused_adagrad_'), reason='this torch has no fused CPU kernels'
)
SHAPES = [(), (0,), (17,), (17,), (17,), (6, 9), (6, 9), (4, 5, 3, 3), (1, 30, 7)]
OPTIONS = [
    dict(),
    dict(bias_correction=False),
    dict(always_adapt=False),
    dict(max_weight_norm=0.5, betas=(0.5, 0.7), eps=1e-2, weight_decay=0.3),
]


def use_plain_path(monkeypatch):
    monkeypatch.setattr(steps.LambStep, 'routes', ())


@pytest.fixture(params=['default', 'plain', 'small-batches', 'plain-alone'])
def path(request, monkeypatch):
    if 'plain' in request.param:
        use_plain_path(monkeypatch)
    if '-' in request.param:
        monkeypatch.setattr(torch_ops, '_CPU_CHUNK', 1 if 'alone' in request.param else 40)


def make_params(dtype=torch.float32, device='cpu'):
    torch.manual_seed(0)
    return [nn.Parameter((torch.randn(shape) / 4).to(device, dtype)) for shape in SHAPES]


def groups(params):
    """Tensors of one shape are in groups that differ in lr alone, and in decay."""
    return [
        dict(params=params[:3], weight_decay=0.0),
        dict(params=[]),
        dict(params=params[3:6], lr=0.003, lr_scale=0.3),
        dict(params=params[6:]),
    ]


def train(optimizer, params, steps, meddle=lambda step, params: None):
    for step in steps:
        torch.manual_seed(step)
        for param in params:
            grad = torch.randn(param.shape).bfloat16()  # the same in each dtype
            param.grad = torch.empty_like(param).copy_(grad)
        meddle(step, params)
        optimizer.step()


def assert_follows(oracle, options, steps, meddle=lambda *_: None, atol=1e-6, **placement):
    results = []
    for cls in (FastLamb, oracle):
        params = make_params(**placement)
        train(cls(groups(params), lr=0.01, **options), params, range(steps), meddle)
        results.append(params)
    torch.testing.assert_close(*results, atol=atol, rtol=0)


@pytest.mark.parametrize(
    ('weight', 'grad', 'options', 'expected'),
    [
        ([3, 4], [2, 0], {}, [2.5, 4]),  # u = (1, 0) and the ratio is 5
        ([0, 0], [2, -3], dict(weight_decay=0.5), [-0.1, 0.1]),  # no weight norm: the ratio is 1
        ([3, 4], [0, 0], {}, [3, 4]),  # no update norm
        ([3, 4], [0, 0], dict(weight_decay=0.5), [2.7, 3.6]),  # u = w / 2 and the ratio is 2
        ([3, 4], [2, 0], dict(max_weight_norm=2), [2.8, 4]),
        ([3, 4], [2, 0], dict(always_adapt=False), [2.9, 4]),
        # m = 0.2 and v = 1, so u = 0.2
        ([0, 0], [2, 0], dict(bias_correction=False, betas=(0.9, 0.75)), [-0.02, 0]),
    ],
)
def test_a_step_worked_by_hand(path, weight, grad, options, expected):
    param = nn.Parameter(torch.tensor(weight, dtype=torch.float32))
    param.grad = torch.tensor(grad, dtype=torch.float32)
    OPTIMIZERS.build(dict(type='FastLamb', params=[param], lr=0.1, weight_decay=0) | options).step()
    assert param.tolist() == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize('options', OPTIONS)
def test_it_follows_the_formula(path, options):
    assert_follows(Formula, options, 12)


@pytest.mark.parametrize('options', OPTIONS[:3])
def test_it_agrees_with_timm_over_100_steps(options):
    timm_optim = pytest.importorskip('timm.optim')

    def timm_lamb(params, always_adapt=True, **options):
        return timm_optim.Lamb(params, max_grad_norm=None, always_adapt=always_adapt, **options)

    assert_follows(timm_lamb, options, 100)


@pytest.mark.parametrize('options', OPTIONS[:2])
@pytest.mark.parametrize('device', ['cpu', 'cuda'])
def test_errors_do_not_grow_over_100_steps(options, device):
    assert_follows(Formula, options, 100, device=device)


def test_each_tensor_counts_its_own_steps(path):
    def drop(step, params):
        params[2 + step % 3].grad = None
        if step < 4:
            params[5].grad = None

    assert_follows(Formula, {}, 8, drop)


def test_any_strides_will_do(path):
    def relay(step, params):
        if step == 0:
            params[7].data = params[7].data.contiguous(memory_format=torch.channels_last)
            params[2].data = params[2].data.repeat_interleave(2)[::2]
        if step == 3:  # the moments keep the old order
            params[5].data = params[5].data.t().contiguous().t()
        if step % 2:
            params[6].grad = params[6].grad.t().contiguous().t()
            params[3].grad = params[3].grad[:1].expand(17)

    assert_follows(Formula, {}, 6, relay)


def test_a_layout_that_changes_after_steady_steps_is_noticed(path):
    def relay(step, params):
        if step == 3:
            params[6].grad = params[6].grad.t().contiguous().t()
        if step == 6:
            params[5].data = params[5].data.t().contiguous().t()

    assert_follows(Formula, {}, 8, relay)


def test_float64_follows_the_formula(path):
    assert_follows(Formula, {}, 5, dtype=torch.float64, atol=1e-12)


def reloaded(optimizer):
    file = io.BytesIO()
    torch.save(optimizer.state_dict(), file)
    return torch.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize('dtype', [torch.float32, torch.bfloat16, torch.float16])
def test_resume_is_exact_and_keeps_float32_moments(dtype):
    unbroken, resumed = make_params(dtype), make_params(dtype)
    reference = FastLamb(groups(unbroken), lr=0.05)
    train(reference, unbroken, range(6))
    first, second = (FastLamb(groups(resumed), lr=0.05) for _ in range(2))
    train(first, resumed, range(3))
    second.load_state_dict(reloaded(first))
    assert second.state[resumed[2]]['exp_avg_sq'].dtype == torch.float32
    train(second, resumed, range(3, 6))
    torch.testing.assert_close(
        [resumed, second.state_dict()['state']],
        [unbroken, reference.state_dict()['state']],
        atol=0,
        rtol=0,
    )


def test_moments_are_taken_from_the_state_that_hooks_return():
    params = make_params(torch.bfloat16)
    first, second = FastLamb(params), FastLamb(params)
    train(first, params, range(2))

    def swap(_, saved):
        return saved | {'state': saved['state'] | {2: saved['state'][3], 3: saved['state'][2]}}

    second.register_load_state_dict_pre_hook(swap)
    second.load_state_dict(reloaded(first))
    assert torch.equal(second.state[params[2]]['exp_avg'], first.state[params[3]]['exp_avg'])


def test_state_moves_between_the_paths(monkeypatch):
    ours, expected = make_params(), make_params()
    train(Formula(groups(expected), lr=0.01), expected, range(9))
    saved = None
    for start in (0, 3, 6):
        with monkeypatch.context() as patch:
            if start == 3:
                use_plain_path(patch)
            optimizer = FastLamb(groups(ours), lr=0.01)
            if saved:
                optimizer.load_state_dict(saved)
            train(optimizer, ours, range(start, start + 3))
            saved = reloaded(optimizer)
    torch.testing.assert_close(ours, expected, atol=1e-6, rtol=0)


def test_it_continues_from_the_state_of_timm():
    timm_optim = pytest.importorskip('timm.optim')
    theirs = make_params()
    reference = timm_optim.Lamb(theirs, lr=0.01, max_grad_norm=None, always_adapt=True)
    train(reference, theirs, range(3))
    ours = copy.deepcopy(theirs)
    optimizer = FastLamb(ours)
    optimizer.load_state_dict(reloaded(reference))
    train(reference, theirs, range(3, 6))
    train(optimizer, ours, range(3, 6))
    torch.testing.assert_close(ours, theirs, atol=1e-6, rtol=0)


def test_a_copy_steps_like_the_original():
    params = make_params()
    optimizer = FastLamb(params)
    train(optimizer, params, range(2))
    twin = copy.deepcopy(optimizer)
    train(optimizer, params, [2])
    train(twin, twin.param_groups[0]['params'], [2])
    torch.testing.assert_close(twin.param_groups[0]['params'], params, atol=0, rtol=0)


def test_a_closure_runs_with_gradients_on():
    param = nn.Parameter(torch.tensor([3.0, 4.0]))

    def closure():
        param[0].backward()
        return 7

    assert FastLamb([param], lr=0.1, weight_decay=0).step(closure) == 7
    assert param.tolist() == pytest.approx([2.5, 4])


@pytest.mark.skipif(not hasattr(torch.amp, 'GradScaler'), reason='no scaler for the CPU')
def test_grad_scaler_unscales_and_skips():
    param = nn.Parameter(torch.tensor([3.0, 4.0]))
    optimizer, scaler = FastLamb([param]), torch.amp.GradScaler('cpu')
    for factor in (math.inf, 2):
        optimizer.zero_grad()
        scaler.scale(param[0] * factor).backward()
        scaler.step(optimizer)
        scaler.update()
    assert optimizer.state[param]['step'] == 1
    assert optimizer.state[param]['exp_avg'].tolist() == pytest.approx([0.2, 0])


@needs_kernels
def test_tensors_that_differ_in_lr_alone_share_a_kernel_call(monkeypatch):
    params = [nn.Parameter(torch.ones(4, 4, 2, 2)) for _ in range(5)]
    params = [nn.Parameter(p.data.contiguous(memory_format=torch.channels_last)) for p in params]
    optimizer = FastLamb([dict(params=[p], lr=0.5**i) for i, p in enumerate(params)])
    train(optimizer, params, [0])
    sizes = []
    monkeypatch.setattr(torch, '_fused_adamw_', lambda ps, *args, **kwargs: sizes.append(len(ps)))
    optimizer.step()
    assert sizes == [5]


@needs_kernels
def test_scratch_is_no_larger_than_the_largest_tensor():
    params = [nn.Parameter(torch.ones(size)) for size in (9 << 20, 2 << 20)]
    optimizer = FastLamb(params)
    for param in params:
        param.grad = torch.ones_like(param)
        moments = {key: torch.zeros(param.shape) for key in ('exp_avg', 'exp_avg_sq')}
        optimizer.state[param] = dict(moments, step=0)
    with torch.profiler.profile(profile_memory=True) as profile:
        optimizer.step()
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == '[memory]']
    peak = torch.tensor([event.nbytes() for event in events]).cumsum(0).max()
    assert 2**20 < peak <= params[0].nbytes + 10_000


@pytest.mark.cuda
def test_a_step_never_waits_for_cuda():
    params = make_params(device='cuda')
    optimizer = FastLamb(params)
    train(optimizer, params, [0])
    torch.cuda.set_sync_debug_mode('error')
    try:
        optimizer.step()
    finally:
        torch.cuda.set_sync_debug_mode('default')
    assert optimizer.state[params[0]]['step'] == 2


@pytest.mark.parametrize(
    'options',
    [
        dict(lr=-1),
        dict(eps=-1),
        dict(weight_decay=math.nan),
        dict(betas=(0.9, 1.0)),
        dict(betas=0.9),
        dict(max_weight_norm=0),
        dict(bias_correction='False'),
    ],
)
def test_bad_options_are_named(options):
    with pytest.raises(ConfigError, match=next(iter(options))):
        FastLamb(make_params(), **options)
    with pytest.raises(ConfigError, match=next(iter(options))):
        FastLamb([dict(params=make_params(), **options)])


def test_sparse_gradients_and_foreign_state_are_refused():
    param = nn.Parameter(torch.ones(3))
    optimizer = FastLamb([param])
    train(optimizer, [param], [0])
    optimizer.state[param]['exp_avg'] = torch.zeros(2)
    with pytest.raises(ConfigError, match='another model'):
        optimizer.step()
    param.grad = param.grad.to_sparse()
    with pytest.raises(ConfigError, match='sparse'):
        optimizer.step()
