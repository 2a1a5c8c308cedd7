import copy
import math

import pytest
import torch
from mmengine.logging import MessageHub
from processes import run_ranks
from toy_runs import Messages, NormNet, ToyData, assert_same_weights, build

from mmoptim_ext import ConfigError

CLIP = dict(clip_grad=dict(max_norm=1))
AMP = dict(type='AutocastOptimWrapper', dtype='bfloat16')
needs_scaler = pytest.mark.skipif(not hasattr(torch.amp, 'GradScaler'), reason='no CPU scaler')


def feed(model, wrapper, *factors):
    """Train on one batch for each factor, which one of its samples is multiplied by."""
    for factor in factors:
        batch = torch.utils.data.default_collate(list(ToyData(4)))
        batch['inputs'][0] *= factor
        batch['target'][0] *= factor
        with wrapper.optim_context(model):
            loss = model(**batch)['loss']
        wrapper.update_params(loss)


def trained(factors, optimizer='AdamW', arguments=(), **options):
    model = NormNet()
    optimizer = dict(arguments, type=optimizer, lr=0.01, weight_decay=0.1)
    wrapper = build(model, 'MAR', optimizer, options)
    feed(model, wrapper, *factors)
    return model, wrapper


def skipped(wrapper):
    return wrapper.state_dict()['mmoptim_ext']['parts']['guard']['skipped']


@pytest.mark.parametrize('optimizer', ['AdamW', 'FastLamb', 'RMSprop'])
@pytest.mark.parametrize(
    'options',
    [
        CLIP,
        CLIP | AMP,
        CLIP | dict(accumulative_counts=2),
        {},
        AMP,
        dict(clip_grad=dict(type='value', clip_value=1)),
    ],
)
@pytest.mark.parametrize('place', [0, 1])
def test_a_bad_batch_leaves_no_trace(optimizer, options, place):
    good = [1] * options.get('accumulative_counts', 1)
    with Messages() as messages:
        factors = good * place + [math.nan, *good[1:]] + good * (2 - place)
        model, wrapper = trained(factors, optimizer, **options)
    clean, clean_wrapper = trained(good * 2, optimizer, **options)
    assert_same_weights(model, clean)
    states = (w.state_dict()['state'] for w in (wrapper, clean_wrapper))
    torch.testing.assert_close(*states, rtol=0, atol=0)
    assert f'Update {place + 1} is skipped: the gradient is not finite' in messages.text
    assert MessageHub.get_current_instance().get_scalar('train/skipped_updates').current() == 1


@pytest.mark.parametrize('options', [{}, CLIP])
def test_it_can_be_turned_off(options):
    assert trained([math.nan], skip_bad_updates=False, **options)[0].head.weight.isnan().all()


def test_too_many_in_a_row_stop_the_run_and_name_the_tensor():
    model, wrapper = trained([math.nan, math.nan, 1], skip_bad_updates=dict(max_in_a_row=3), **CLIP)
    before = copy.deepcopy(model)
    model.blocks[1].bias.register_hook(lambda grad: grad / 0)
    feed(model, wrapper, 1, 1)
    with pytest.raises(RuntimeError, match=r'3 updates in a row.* blocks\.1\.bias\.'):
        feed(model, wrapper, 1)
    assert_same_weights(model, before)


def test_a_sparse_gradient_can_be_named():
    model = torch.nn.Embedding(3, 2, sparse=True)
    options = dict(skip_bad_updates=dict(max_in_a_row=1))
    wrapper = build(model, 'Grouped', dict(type='SGD', lr=0.1), options)
    with pytest.raises(RuntimeError, match='that of weight'):
        wrapper.update_params(model(torch.tensor([1, 1])).sum() * math.nan)


def test_a_spike_is_skipped_also_after_a_resume():
    options = dict(skip_bad_updates=dict(spike_sigmas=6))
    model, wrapper = trained([1] * 12, **options)
    resumed = build(model, 'MAR', dict(type='AdamW', lr=0.01, weight_decay=0.1), options)
    resumed.load_state_dict(copy.deepcopy(wrapper.state_dict()))
    feed(model, resumed, 1000, 1)
    assert skipped(resumed) == 1
    assert_same_weights(model, trained([1] * 13)[0])


@needs_scaler
@pytest.mark.parametrize('options', [CLIP, {}])
@pytest.mark.parametrize('fused', [None, True])
def test_a_scalers_search_does_not_count(options, fused):
    scaling = dict(
        loss_scale=dict(init_scale=2.0**127, backoff_factor=2.0**-20),
        skip_bad_updates=dict(max_in_a_row=1),
    )
    model, wrapper = trained([30] * 14, arguments=dict(fused=fused), **AMP, **scaling, **options)
    assert wrapper.loss_scaler.get_scale() < 2.0**125
    assert skipped(wrapper) == 0
    assert not torch.equal(model.head.weight, NormNet().head.weight)


@needs_scaler
@pytest.mark.parametrize('optimizer', ['AdamW', 'RMSprop'])
@pytest.mark.parametrize('options', [{}, CLIP, dict(clip_grad=dict(type='value', clip_value=1))])
@pytest.mark.parametrize(('scale', 'is_skipped'), [(2.0**80, False), (2.0**127, True)])
def test_a_large_scale_skips_only_what_overflows(optimizer, options, scale, is_skipped):
    """Under bfloat16 a dynamic scale keeps growing, until the scaled norm would overflow."""
    model, wrapper = trained([30], optimizer, **AMP, loss_scale=dict(init_scale=scale), **options)
    assert torch.equal(model.head.weight, NormNet().head.weight) == is_skipped
    assert skipped(wrapper) == 0


@needs_scaler
def test_under_a_scaler_and_a_fused_optimizer_a_bad_batch_still_counts():
    model, wrapper = trained([1, math.nan, 1], arguments=dict(fused=True), **AMP, **CLIP)
    assert skipped(wrapper) == 1
    assert_same_weights(model, trained([1, 1], arguments=dict(fused=True), **AMP, **CLIP)[0])


@pytest.mark.parametrize(
    ('value', 'message'),
    [
        ('yes', 'True or False'),
        (dict(max_in_row=1), 'max_in_a_row'),
        (dict(spike_sigmas=0), 'spike'),
    ],
)
def test_mistakes_are_refused(value, message):
    with pytest.raises(ConfigError, match=message):
        trained([], skip_bad_updates=value)


def test_one_ranks_bad_batch_is_skipped_on_all():
    statuses, output = run_ranks(2, __file__)
    assert statuses == [0, 0], output[-3000:]


if __name__ == '__main__':
    torch.distributed.init_process_group('gloo')
    for options in ({}, CLIP, CLIP | AMP):
        model = torch.nn.parallel.DistributedDataParallel(NormNet(), broadcast_buffers=False)
        wrapper = build(model, 'MAR', dict(type='AdamW', lr=0.01, weight_decay=0.1), options)
        feed(model, wrapper, 1, math.nan if torch.distributed.get_rank() else 1, 1)
        assert skipped(wrapper) == 1
        assert_same_weights(model.module, trained([1, 1], **options)[0])
