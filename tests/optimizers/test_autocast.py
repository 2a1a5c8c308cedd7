"""AutocastOptimWrapper against mixed-precision loops written out in plain torch."""

import copy
import math

import pytest
import torch
from torch import nn

from mmoptim_ext import AutocastOptimWrapper, ConfigError, MAROptimWrapperConstructor
from mmoptim_ext.optimizers import autocast

HAS_SCALER = hasattr(torch.amp, 'GradScaler')
needs_scaler = pytest.mark.skipif(not HAS_SCALER, reason='this torch has no scaler for the CPU')


def make_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))


def wrap(model, optimizer=None, **options):
    optimizer = optimizer or dict(type='SGD', lr=0.1, momentum=0.9)
    cfg = dict(type='AutocastOptimWrapper', optimizer=optimizer, **options)
    return MAROptimWrapperConstructor(cfg)(model)


def loss_of(model, step):
    inputs = torch.randn(16, 4, generator=torch.Generator().manual_seed(step))
    inputs = inputs.to(model[0].weight)
    return (model(inputs).float() - inputs[:, :1]).square().mean()


def train(model, wrapper, steps, factor=1):
    for step in steps:
        with wrapper.optim_context(model):
            loss = loss_of(model, step)
        wrapper.update_params(loss * factor)


def assert_same_weights(model, other, atol=0):
    torch.testing.assert_close(model.state_dict(), other.state_dict(), atol=atol, rtol=0)


@pytest.mark.parametrize(
    ('dtype', 'device', 'expected'),
    [
        (None, 'cpu', torch.bfloat16),
        ('bfloat16', 'cpu', torch.bfloat16),
        (torch.bfloat16, 'cpu', torch.bfloat16),
        ('float32', 'cpu', torch.float32),
        ('float64', 'cpu', torch.float32),
        pytest.param('float16', 'cpu', torch.float16, marks=needs_scaler),
        (None, 'cuda', torch.float16),
    ],
)
def test_the_forward_pass_runs_in_the_dtype(dtype, device, expected):
    model = make_model().to(device)
    with wrap(model, dtype=dtype).optim_context(model):
        assert model(torch.ones(1, 4, device=device)).dtype == expected


@pytest.mark.parametrize('loss_scale', ['dynamic', 128, 128.0, dict(init_scale=4.0), None])
def test_clipping_and_accumulation_see_unscaled_gradients(loss_scale):
    model, expected = make_model(), make_model()
    options = dict(loss_scale=loss_scale, accumulative_counts=2, clip_grad=dict(max_norm=0.9))
    train(model, wrap(model, **options), range(8))

    optimizer = torch.optim.SGD(expected.parameters(), lr=0.1, momentum=0.9)
    for step in range(8):
        with torch.autocast('cpu', torch.bfloat16):
            loss = loss_of(expected, step)
        (loss / 2).backward()
        if step % 2:
            nn.utils.clip_grad_norm_(expected.parameters(), 0.9)
            optimizer.step()
            optimizer.zero_grad()
    assert_same_weights(model, expected, atol=1e-6)


def test_the_settings_of_harmon_train():
    model = make_model()
    wrapper = wrap(
        model,
        dict(type=torch.optim.AdamW, lr=1e-5, betas=(0.9, 0.95), weight_decay=0.02),
        dtype='bfloat16',
        loss_scale='dynamic',
        accumulative_counts=5,
        clip_grad=dict(max_norm=1.0, error_if_nonfinite=False),
    )
    train(model, wrapper, [0] * 10)
    assert loss_of(model, 0) < loss_of(make_model(), 0)
    assert wrapper.optimizer.state[model[0].weight]['step'] == 2


@needs_scaler
@pytest.mark.parametrize(('loss_scale', 'after'), [(dict(init_scale=64.0), 32), (64, 64)])
def test_an_overflow_skips_the_update_and_halves_a_dynamic_scale(loss_scale, after):
    model = make_model()
    wrapper = wrap(model, dtype='float16', loss_scale=loss_scale, clip_grad=dict(max_norm=1))
    train(model, wrapper, [0], factor=1e6)
    assert_same_weights(model, make_model())
    assert wrapper.loss_scaler.get_scale() == after


@needs_scaler
def test_scaling_saves_gradients_too_small_for_float16():
    moved = []
    for loss_scale in (None, 2.0**24):
        model = make_model()
        wrapper = wrap(model, dict(type='SGD', lr=1e8), dtype='float16', loss_scale=loss_scale)
        train(model, wrapper, [0], factor=1e-9)
        moved.append(not torch.equal(model[0].weight, make_model()[0].weight))
    assert moved == [False, True]


@pytest.mark.parametrize('dtype', ['bfloat16', pytest.param('float16', marks=needs_scaler)])
@pytest.mark.parametrize('optimizer', ['AdamW', 'FastLamb'])
def test_resume_is_exact(dtype, optimizer):
    def build(model):
        loss_scale = dict(init_scale=2.0**17, growth_interval=3)  # it both overflows and grows
        return wrap(model, dict(type=optimizer, lr=0.01), dtype=dtype, loss_scale=loss_scale)

    unbroken, resumed = make_model(), make_model()
    reference, first, second = build(unbroken), build(resumed), build(resumed)
    train(unbroken, reference, range(12))
    train(resumed, first, range(5))
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    train(resumed, second, range(5, 12))
    assert_same_weights(resumed, unbroken)
    assert second.state_dict().get('loss_scaler') == reference.state_dict().get('loss_scaler')


@pytest.mark.parametrize(('loss_scale', 'expected'), [('dynamic', 512), (8, 8), (None, 1)])
def test_a_checkpoint_of_amp_optim_wrapper_gives_the_scale_but_not_the_settings(
    loss_scale, expected
):
    model = make_model()
    wrapper = wrap(model, loss_scale=loss_scale)
    scaler = dict(
        scale=512.0, growth_factor=3.0, backoff_factor=0.5, growth_interval=7, _growth_tracker=2
    )
    saved = wrapper.state_dict() | {'loss_scaler': scaler}
    wrapper.load_state_dict(saved)
    assert wrapper.loss_scaler.get_scale() == (expected if HAS_SCALER else 1)
    assert wrapper.loss_scaler.state_dict().get('growth_interval') != 7
    assert saved['loss_scaler'] is scaler


def test_an_update_with_no_gradients_changes_nothing():
    model = make_model()
    wrap(model, clip_grad=dict(max_norm=1)).update_params(torch.ones((), requires_grad=True))
    assert_same_weights(model, make_model())


@pytest.mark.skipif(HAS_SCALER, reason='this torch can do both')
def test_old_torch_says_what_it_cannot_do_on_a_cpu(monkeypatch):
    warnings = []
    monkeypatch.setattr(autocast, 'warn', warnings.append)
    wrap(make_model())
    assert len(warnings) == 1 and 'unscaled' in warnings[0]
    with pytest.raises(ConfigError, match='bfloat16'):
        wrap(make_model(), dtype='float16')


@pytest.mark.parametrize(
    ('options', 'message'),
    [
        (dict(dtype='bfloat'), "Did you mean 'bfloat16'"),
        (dict(dtype=torch.int8), 'dtype'),
        (dict(loss_scale='static'), "'dynamic', a number"),
        (dict(loss_scale=0), 'loss_scale'),
        (dict(loss_scale=math.inf), 'loss_scale'),
        (dict(loss_scale=dict(init_scal=2)), "Did you mean 'init_scale'"),
        pytest.param(dict(loss_scale=dict(growth_factor=0.5)), 'growth', marks=needs_scaler),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ConfigError, match=message):
        AutocastOptimWrapper(optimizer=torch.optim.SGD(make_model().parameters(), 0.1), **options)


@needs_scaler
def test_float16_weights_cannot_be_scaled():
    with pytest.raises(ConfigError, match='loss_scale=None'):
        wrap(make_model().half())


@pytest.mark.parametrize('device', ['cpu', 'cuda'])
def test_bfloat16_weights_train_with_the_default_loss_scale(device, monkeypatch):
    def as_on_cuda(grads, *_):
        raise NotImplementedError(f'not implemented for {grads[0].dtype}')

    monkeypatch.setattr(torch, '_amp_foreach_non_finite_check_and_unscale_', as_on_cuda)
    model, expected = (make_model().to(device, torch.bfloat16) for _ in range(2))
    wrapper = wrap(model)
    train(model, wrapper, [0], factor=math.inf)  # this is still skipped
    train(model, wrapper, range(3))
    train(expected, wrap(expected, dtype='bfloat16', loss_scale=None), range(3))
    assert_same_weights(model, expected)
    assert not torch.equal(model[0].weight, make_model()[0].weight.to(model[0].weight))


def test_a_gpu_cannot_scale_float16_activations_over_bfloat16_weights(monkeypatch):
    monkeypatch.setattr(AutocastOptimWrapper, '_device_type', lambda _: 'cuda')
    with pytest.raises(ConfigError, match="bfloat16 weights. Use dtype='bfloat16'"):
        wrap(make_model().bfloat16(), dtype='float16')
