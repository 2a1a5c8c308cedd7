"""A stem that the model freezes and a hook releases trains as if it had been planned for."""

import pytest
import torch
from mmengine.optim import CosineAnnealingLR
from toy_runs import FrozenStem, ToyNet, assert_same_weights, build, optim, resume, train, update

from mmoptim_ext import MAROptimWrapperConstructor

SGD = dict(type='SGD', lr=0.1, momentum=0.9, weight_decay=0.1)
CLIP = dict(clip_grad=dict(max_norm=0.5))
SCHEDULES = dict(
    ours=[
        dict(type='WarmupAnnealingLR', warmup=3, by_epoch=False),
        dict(type='AnnealingWeightDecay', final_weight_decay=0.3, by_epoch=False),
    ],
    stock=[
        dict(type='LinearLR', start_factor=0.1, by_epoch=False, end=9),
        dict(type='CosineAnnealingLR', by_epoch=False, begin=9, eta_min_ratio=0.1),
        dict(type='CosineAnnealingMomentum', by_epoch=False, eta_min=0.5),
    ],
)


def released(*hooks, optimizer=SGD, **overrides):
    return dict(
        model=dict(type='FrozenStem'),
        optim_wrapper=optim(optimizer=optimizer, wrapper=CLIP),
        custom_hooks=[dict(type=name) for name in ('Releases', *hooks)],
        **overrides,
    )


@pytest.mark.parametrize('schedule', SCHEDULES)
def test_it_trains_as_under_freeze_until(tmp_path, schedule):
    held = optim(optimizer=SGD, wrapper=CLIP, rules=[dict(match='embed', freeze_until=6)])
    expected = train(tmp_path / 'a', optim_wrapper=held, param_scheduler=SCHEDULES[schedule])
    found = train(tmp_path / 'b', **released(param_scheduler=SCHEDULES[schedule]))
    assert_same_weights(found, expected, 1e-6)
    assert not torch.allclose(found.model.embed.weight, ToyNet().embed.weight, atol=1e-4)


@pytest.mark.parametrize(
    ('schedule', 'runner_type', 'explicit'),
    [('ours', 'FlexibleRunner', False), ('stock', 'Runner', False), ('stock', 'Runner', True)],
)
def test_it_resumes_before_and_after_the_release(tmp_path, schedule, runner_type, explicit):
    overrides = dict(param_scheduler=SCHEDULES[schedule], runner_type=runner_type)
    overrides = released('SafeResumeHook', optimizer=None, **overrides)
    whole = train(tmp_path, **overrides)
    for epoch in (1, 2):
        path = tmp_path / f'epoch_{epoch}.pth'
        assert_same_weights(resume(tmp_path / str(epoch), path, explicit, **overrides), whole)


def lr_by_name(wrapper):
    return {name: g['lr'] for g in wrapper.optimizer.param_groups for name in g['param_names']}


@pytest.mark.parametrize(
    ('schedule', 'end'),
    [
        (lambda w: CosineAnnealingLR(w, T_max=6, eta_min_ratio=0.1), 0.005),
        (lambda w: CosineAnnealingLR(w, T_max=6, eta_min=0.02), 0.02),
        (lambda w: torch.optim.lr_scheduler.LambdaLR(w.optimizer, lambda t: 1 - t / 10), 0.02),
    ],
)
def test_a_scheduler_takes_the_new_groups_to_their_own_end(schedule, end):
    model = FrozenStem()
    wrapper = build(model, 'MAR', SGD, rules=[dict(match='embed', lr_mult=0.5)])
    scheduler = schedule(wrapper)
    for step in range(6):
        model.embed.requires_grad_(step >= 2)
        update(model, wrapper)
        scheduler.step()
    update(model, wrapper)
    rates = lr_by_name(wrapper)
    assert (rates['embed.weight'], rates['embed.bias']) == pytest.approx((end, end))


def test_timms_scheduler_reaches_the_new_groups():
    schedulers = pytest.importorskip('timm.scheduler')
    model = FrozenStem()
    wrapper = build(model, 'MAR', SGD, rules=[dict(match='embed', lr_mult=0.5)])
    scheduler = schedulers.StepLRScheduler(wrapper.optimizer, decay_t=2, decay_rate=0.5)
    for epoch in range(5):
        model.embed.requires_grad_(epoch >= 2)
        scheduler.step(epoch)
        update(model, wrapper)
    assert lr_by_name(wrapper)['embed.weight'] == 0.1 * 0.5 * 0.5**2


def test_an_lr_that_a_hook_has_set_is_shared_at_first_and_then_left_alone():
    def start():
        model = FrozenStem()
        return model, build(model, 'MAR', SGD)

    model, wrapper = start()
    for group in wrapper.optimizer.param_groups:
        group['lr'] /= 2
    update(model.requires_grad_(True), wrapper)
    assert set(lr_by_name(wrapper).values()) == {0.05}
    wrapper.optimizer.param_groups[-1]['lr'] = 0.001
    update(model, wrapper)
    assert lr_by_name(wrapper)['embed.weight'] == 0.001
    model, resumed = start()
    resumed.load_state_dict(wrapper.state_dict())
    update(model, resumed)
    assert lr_by_name(resumed) == lr_by_name(wrapper)


def test_a_rule_and_a_group_of_the_users_own_win():
    model = FrozenStem()
    wrapper = build(model, rules=[dict(match='embed.bias', freeze=True)])
    model.requires_grad_(True)
    wrapper.optimizer.add_param_group(dict(params=[model.embed.weight], lr=0.0))
    update(model, wrapper, 2)
    assert_same_weights(model.embed, ToyNet().embed)


def test_an_override_of_add_params_gives_the_values():
    class Halving(MAROptimWrapperConstructor):
        def add_params(self, params, module, prefix='', is_dcn_module=None):
            super().add_params(params, module, prefix, is_dcn_module)
            for group in params if prefix == 'embed' else ():
                group['lr'] /= 2

    model = FrozenStem()
    wrapper = Halving(dict(optimizer=SGD))(model)
    model.requires_grad_(True)
    update(model, wrapper)
    added = wrapper.optimizer.param_groups[2:]
    found = [(*group['param_names'], group['lr'], group['weight_decay']) for group in added]
    assert found == [('embed.bias', 0.05, 0), ('embed.weight', 0.05, 0.1)]
