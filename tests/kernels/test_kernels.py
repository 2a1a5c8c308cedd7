"""The fused step and the clipping that constructors turn on, against torch's plain ones."""

import copy
import io
import pickle

import cuda_rules
import pytest
import torch
from mmengine.optim import OptimWrapper
from torch import nn
from torch.optim import SGD, Adagrad, Adam, AdamW, RMSprop

from mmoptim_ext import ConfigError, GroupedOptimWrapperConstructor, speed_up
from mmoptim_ext.kernels import layouts, routes, table, torch_ops
from mmoptim_ext.kernels.average import Lerp
from mmoptim_ext.update import clipping
from mmoptim_ext.update.controller import Controller

needs_kernels = pytest.mark.skipif(
    not hasattr(torch, '_fused_adagrad_'), reason='this torch has no fused CPU kernels'
)
SHAPES = [(), (37,), (0,), (9, 21), (4, 6, 3, 3)]
CASES = {
    'adamw': (AdamW, dict(weight_decay=0.1)),
    'adamw-amsgrad': (AdamW, dict(amsgrad=True, maximize=True, betas=(0.8, 0.5))),
    'adam': (Adam, dict(weight_decay=0.1)),
    'adagrad': (Adagrad, dict(weight_decay=0.1, lr_decay=0.1, initial_accumulator_value=0.5)),
    'sgd': (SGD, dict(weight_decay=0.1, maximize=True)),
    'sgd-dampened': (SGD, dict(momentum=0.9, dampening=0.3)),
    'sgd-nesterov': (SGD, dict(momentum=0.9, nesterov=True, weight_decay=0.1)),
}
each_case = pytest.mark.parametrize('case', CASES)
adamw_and_sgd = pytest.mark.parametrize('case', ['adamw', 'sgd-nesterov'])


def make_params(dtype=torch.float32, device='cpu'):
    torch.manual_seed(0)
    return [nn.Parameter(torch.randn(shape).to(device, dtype)) for shape in SHAPES]


def build(case, params, fast=True):
    cls, options = CASES[case]
    optimizer = cls([dict(params=params[:2], lr=0.02), dict(params=params[2:])], lr=0.01, **options)
    if fast:
        speed_up(optimizer)
    return optimizer


def train(optimizer, params, steps, meddle=lambda step, params: None):
    for step in steps:
        torch.manual_seed(step)
        for param in params:
            param.grad = torch.empty_like(param).copy_(torch.randn(param.shape))
        meddle(step, params)
        optimizer.step()


def assert_like_plain(case, meddle=lambda step, params: None, atol=2e-6, **placement):
    results = []
    for fast in (True, False):
        params = make_params(**placement)
        train(build(case, params, fast), params, range(6), meddle)
        results.append([params, [param.grad for param in params]])
    torch.testing.assert_close(*results, atol=atol, rtol=0)


@pytest.fixture
def fused_tensors(monkeypatch):
    """The tensors that have been given to a kernel."""
    seen, run = [], torch_ops._fused_step

    def spy(cls, group, steps, columns, *args):
        seen.extend(columns['weight'])
        run(cls, group, steps, columns, *args)

    monkeypatch.setattr(torch_ops, '_fused_step', spy)
    return seen


@each_case
def test_steps_match_the_plain_optimizer(case, device):
    assert_like_plain(case, device=device)


@each_case
@pytest.mark.parametrize(('dtype', 'atol'), [(torch.float64, 1e-7), (torch.complex64, 2e-6)])
def test_other_dtypes_match(case, dtype, atol):
    assert_like_plain(case, dtype=dtype, atol=atol)


def late_gradient(step, params):
    if step < 3:
        params[3].grad = None


def alternating_gradients(step, params):
    params[3 + step % 2].grad = None


def transposed_gradient(step, params):
    if step >= 3:
        params[3].grad = params[3].grad.t().contiguous().t()


def no_gradients(step, params):
    for param in params if step in (0, 3, 4) else ():
        param.grad = None


def broadcast_gradient(step, params):
    if step >= 3:
        params[3].grad = params[3].grad[:1].expand(9, 21)


def channels_last_from(start):
    def relay(step, params):
        if step == start:
            params[4].data = params[4].data.contiguous(memory_format=torch.channels_last)
            params[4].grad = params[4].grad.contiguous(memory_format=torch.channels_last)

    return relay


def weight_with_gaps(step, params):
    if step == 3:
        params[1].data = params[1].data.repeat_interleave(2)[::2]


@each_case
@pytest.mark.parametrize(
    'meddle',
    [
        late_gradient,
        alternating_gradients,
        no_gradients,
        transposed_gradient,
        broadcast_gradient,
        channels_last_from(0),
        channels_last_from(3),
        weight_with_gaps,
    ],
)
def test_awkward_tensors_match(case, meddle):
    assert_like_plain(case, meddle)


@pytest.mark.parametrize('case', ['adam', 'sgd-nesterov'])
def test_a_model_cast_after_the_build_matches(case):
    def cast_one(step, params):
        if step == 0:
            grad, params[3].grad = params[3].grad, None
            params[3].data = params[3].data.bfloat16()
            params[3].grad = grad.bfloat16()

    assert_like_plain(case, cast_one, atol=0.04)


def test_sparse_gradients_train_under_sgd():
    def sparsify(step, params):
        if step >= 2:
            params[3].grad = params[3].grad.to_sparse(1)

    assert_like_plain('sgd-dampened', sparsify)


def test_layouts_are_still_checked_without_the_private_guard(monkeypatch):
    monkeypatch.setattr(layouts, '_guard_works', lambda: False)
    assert_like_plain('adamw', transposed_gradient)


@pytest.mark.parametrize('name', ['AdamW', 'SGD', 'FastLamb', 'FastMuon'])
def test_a_steady_run_sorts_its_tensors_once(name, monkeypatch):
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(5)))
    model[2].bfloat16()
    wrapper = GroupedOptimWrapperConstructor(dict(optimizer=dict(type=name, lr=0.1)))(model)
    for step in range(3):
        wrapper.update_params(sum(param.sum() for param in model.parameters()))
        if step == 0:
            monkeypatch.setattr(table.Table, 'sort', refuse)


def test_the_norm_clipping_and_the_average_take_an_empty_last_tensor(monkeypatch):
    """Most of a rank's shards under FSDP1 are empty."""
    cuda_rules.enforce(monkeypatch)
    params = [nn.Parameter(torch.ones(rows, 2)) for rows in (2, 0)]
    for param in params:
        param.grad = torch.ones_like(param)
    assert clipping.Clipping(nn.Module()).clip(params, max_norm=1) == 2
    Lerp()([param.grad for param in params], params, [], 0.5)
    torch.testing.assert_close(params[0].grad, torch.full((2, 2), 0.75))


def test_a_snapshot_notices_each_change_of_layout():
    first, second = torch.zeros(3, 3), torch.zeros(4)
    same = layouts.snapshot([first, second])
    assert same(first + 1, second + 1)
    assert not same(first)
    assert not same(first.t(), second)
    assert not same(first, second[:3])
    assert not same(first, second.double())


@needs_kernels
@each_case
def test_only_the_tensor_that_does_not_fit_leaves_the_kernel(case, fused_tensors):
    params = make_params()
    params[4].data = params[4].data.contiguous(memory_format=torch.channels_last)
    optimizer = build(case, params)
    train(optimizer, params, range(3))
    fused_tensors.clear()
    train(optimizer, params, [3], transposed_gradient)
    assert [id(p) for p in fused_tensors] == [id(params[i]) for i in (0, 1, 4)]  # 2 is empty
    assert type(optimizer) is CASES[case][0]


def refuse(*args, **kwargs):
    raise TypeError('changed signature')


@pytest.mark.parametrize('kernel', [lambda *args, **kwargs: None, refuse])
def test_a_kernel_that_disagrees_or_refuses_is_not_used(kernel, monkeypatch):
    monkeypatch.setattr(routes, '_verdicts', {})
    monkeypatch.setattr(torch, '_fused_adamw_', kernel)
    assert_like_plain('adamw')


def test_checking_a_kernel_draws_no_random_numbers(monkeypatch):
    monkeypatch.setattr(routes, '_verdicts', {})
    params = make_params()
    params[1].grad, before = torch.ones(37), torch.get_rng_state()
    build('adamw', params).step()
    assert routes._verdicts and torch.equal(torch.get_rng_state(), before)


class OwnAdamW(AdamW):
    pass


@pytest.mark.parametrize(
    'make',
    [
        lambda params: AdamW(params, foreach=False),
        lambda params: AdamW(params, fused=False),
        lambda params: AdamW([dict(params=params[:1]), dict(params=params[1:], foreach=True)]),
        lambda params: AdamW(params, differentiable=True),
        lambda params: AdamW([param.detach().to('meta') for param in params]),
        lambda params: AdamW([dict(params=[])]),
        OwnAdamW,
        RMSprop,
    ],
)
def test_choices_made_and_unknown_classes_are_left_alone(make):
    optimizer = make(make_params())
    before = dict(optimizer.defaults)
    speed_up(optimizer)
    assert optimizer.defaults == before
    assert 'step' not in vars(optimizer)


@each_case
def test_resume_is_exact(case):
    unbroken, resumed = make_params(), make_params()
    train(build(case, unbroken), unbroken, range(6), late_gradient)

    optimizer, file = build(case, resumed), io.BytesIO()
    train(optimizer, resumed, range(2), late_gradient)
    torch.save(optimizer.state_dict(), file)
    optimizer = build(case, resumed)
    optimizer.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    train(optimizer, resumed, range(2, 6), late_gradient)
    torch.testing.assert_close(resumed, unbroken, atol=0, rtol=0)


@adamw_and_sgd
def test_checkpoints_and_copies_do_not_ask_for_an_unguarded_kernel(case):
    params = make_params()
    optimizer = build(case, params)
    train(optimizer, params, range(2))
    stock = build(case, make_params(), fast=False)
    stock.load_state_dict(optimizer.state_dict())
    for other in (stock, copy.deepcopy(optimizer), pickle.loads(pickle.dumps(optimizer))):
        assert not any(group.get('fused') for group in [other.defaults, *other.param_groups])
        assert len(other.state) == len(params)


def test_state_that_is_replaced_or_edited_between_steps_is_obeyed():
    results = []
    for fast in (True, False):
        params = make_params()
        optimizer = build('adamw', params, fast)
        train(optimizer, params, range(2))
        earlier = copy.deepcopy(optimizer.state_dict())
        train(optimizer, params, range(2, 4))
        optimizer.load_state_dict(earlier)
        train(optimizer, params, [4])
        optimizer.state[params[1]]['step'].fill_(50)
        train(optimizer, params, [5])
        del optimizer.state[params[3]]
        train(optimizer, params, [6])
        results.append([params, optimizer.state_dict()['state']])
    torch.testing.assert_close(*results)


def test_state_of_the_wrong_shape_is_an_error():
    params = make_params()
    optimizer = build('adamw', params)
    train(optimizer, params, range(2))
    optimizer.state[params[1]]['exp_avg'] = torch.zeros(5)
    with pytest.raises(ConfigError, match='another model'):
        optimizer.step()


@needs_kernels  # and on torch 2.1, one torch.compile takes the hooks off every optimizer
@adamw_and_sgd
def test_hooks_closures_and_schedulers_run_once_a_step(case):
    params, calls = make_params(), []
    optimizer = build(case, params)
    optimizer.register_step_pre_hook(lambda *_: calls.append('before'))
    optimizer.register_step_post_hook(lambda *_: calls.append('after'))
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, gamma=0.5)

    def closure():
        calls.append('closure')
        loss = sum(param.sum() for param in params)
        loss.backward()
        transposed_gradient(3, params)  # so that both kinds of step run
        return 7

    assert optimizer.step(closure) == 7
    scheduler.step()
    assert calls == ['before', 'closure', 'after']
    assert [group['lr'] for group in optimizer.param_groups] == [0.01, 0.005]
    assert not torch.equal(params[1], make_params()[1])


@adamw_and_sgd
def test_groups_may_be_swapped_between_steps(case):
    results = []
    for fast in (True, False):
        params = make_params()
        optimizer = build(case, params, fast)
        train(optimizer, params, range(3))
        params[1] = nn.Parameter(torch.ones(74)[::2])
        optimizer.param_groups[0]['params'] = params[:2]
        groups = optimizer.param_groups
        for step in range(3, 7):  # one group at a time, as DeepSpeed steps
            optimizer.param_groups = [groups[step % 2]]
            train(optimizer, params, [step])
        results.append(params)
    torch.testing.assert_close(*results)


def test_a_compiled_function_can_call_the_step():
    ours, theirs = make_params(), make_params()
    optimizer = build('adamw', ours)
    train(build('adamw', theirs), theirs, [0])
    for param, other in zip(ours, theirs):
        param.grad = other.grad
    torch.compile(lambda: optimizer.step(), backend='eager')()
    torch.testing.assert_close(ours, theirs, atol=0, rtol=0)


@needs_kernels
def test_constructors_turn_the_kernel_on(fused_tensors):
    model = nn.Linear(3, 3)
    wrapper = GroupedOptimWrapperConstructor(dict(optimizer=dict(type='AdamW', lr=0.1)))(model)
    for _ in range(2):
        fused_tensors.clear()
        wrapper.update_params(model(torch.ones(3)).sum())
    assert {id(p) for p in fused_tensors} == {id(model.weight), id(model.bias)}


@pytest.mark.parametrize(
    'options',
    [
        dict(max_norm=0.5),
        dict(max_norm=1e6),
        *(dict(max_norm=0.5, norm_type=order) for order in ('inf', 1)),
    ],
)
@pytest.mark.parametrize('dtype', [torch.float32, torch.float64])
def test_clipping_matches_torch(options, dtype):
    results, sizes = [], (5000, 40_000)
    for clip in (clipping.Clipping(nn.Module()).clip, nn.utils.clip_grad_norm_):
        params = make_params(dtype) + [nn.Parameter(torch.zeros(n, dtype=dtype)) for n in sizes]
        if 'norm_type' in options:
            del params[2]  # an empty tensor has no maximum
        for param in params[1:]:
            param.grad = torch.randn_like(param)
        params[-3].grad = params[-3].grad.contiguous(memory_format=torch.channels_last)
        results.append(
            [torch.tensor(float(clip(iter(params), **options))), [param.grad for param in params]]
        )
    torch.testing.assert_close(*results)


def test_a_wrapper_clips_by_our_function_and_still_reports_overflow():
    param = nn.Parameter(torch.zeros(2))
    clip_grad = dict(max_norm=1, error_if_nonfinite=True)
    wrapper = OptimWrapper(SGD([param], lr=1), clip_grad=clip_grad)
    part = Controller.of(wrapper).add(clipping.Clipping(nn.Module()))
    assert wrapper.clip_func == part.clip
    wrapper.update_params(param @ torch.tensor([3.0, 4.0]))
    assert param.tolist() == pytest.approx([-0.6, -0.8])
    with pytest.raises(RuntimeError, match='non-finite'):
        wrapper.update_params(param.sum() * float('inf'))
