"""A stem that the model freezes and a hook releases trains as if it had been planned for."""

import pytest
import torch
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
