import copy

import pytest
import torch
from mmengine.optim import CosineAnnealingLR, OptimWrapper
from toy_runs import Messages, ToyNet, assert_same_weights, build, update

from mmoptim_ext import ConfigError, Controller


def moments(model, wrapper):
    state = wrapper.optimizer.state
    return {
        name.replace('_orig_mod.', ''): state[param]['exp_avg']
        for name, param in model.named_parameters()
        if state.get(param)
    }


def trained(*args, **kwargs):
    model = ToyNet()
    wrapper = build(model, *args, **kwargs)
    update(model, wrapper, 3)
    return model, wrapper


def saved(wrapper):
    return copy.deepcopy(wrapper.state_dict())


@pytest.mark.parametrize(
    ('make_model', 'arguments'),
    [
        (ToyNet, dict(constructor='Grouped')),
        (ToyNet, dict(rules=[dict(match='blocks.1', lr_mult=7)])),
        (lambda: ToyNet(reverse=True), dict(constructor='MAR')),
        (lambda: torch.compile(ToyNet(), backend='eager'), {}),
    ],
)
def test_state_follows_names(make_model, arguments):
    model, wrapper = trained()
    other_model = make_model()
    other = build(other_model, **arguments)
    other.optimizer.load_state_dict(wrapper.optimizer.state_dict())
    torch.testing.assert_close(moments(other_model, other), moments(model, wrapper), rtol=0, atol=0)


def test_settings_come_from_the_config_and_differences_are_logged():
    _, wrapper = trained('MAR')
    other = build(None, 'MAR', dict(type='AdamW', lr=0.5, betas=(0.8, 0.9), weight_decay=0.1))
    with Messages() as messages:
        other.load_state_dict(saved(wrapper))
    assert {(g['lr'], g['betas']) for g in other.param_groups} == {(0.5, (0.8, 0.9))}
    assert 'lr 0.01 -> 0.5' in messages.text
    assert 'weight_decay' not in messages.text


def test_tensors_that_gain_or_lose_state_are_listed():
    _, wrapper = trained(rules=[dict(match='embed', freeze=True)])
    model = ToyNet()
    other = build(model, rules=[dict(match='head', freeze=True)])
    with Messages() as messages:
        other.load_state_dict(saved(wrapper))
    assert 'new optimizer state: embed.bias, embed.weight' in messages.text
    assert 'lose their state: head.bias, head.weight' in messages.text
    update(model, other)
    assert other.optimizer.state[model.embed.weight]['step'] == 1
    assert other.optimizer.state[model.norm.weight]['step'] == 4


@pytest.mark.parametrize('constructor', ['MAR', 'Default'])
def test_another_optimizer_or_shape_is_refused_by_name(constructor):
    state = saved(trained(constructor)[1])
    with pytest.raises(ConfigError, match='the config has SGD'):
        build(None, 'MAR', dict(type='SGD', lr=0.1)).load_state_dict(copy.deepcopy(state))
    with pytest.raises(ConfigError, match=r'embed\.\w+ .*\(8,'):
        build(ToyNet(width=8)).load_state_dict(state)


def test_a_newer_format_is_refused():
    state = saved(trained()[1])
    state['mmoptim_ext']['version'] += 1
    with pytest.raises(ConfigError, match='Upgrade'):
        build().load_state_dict(state)


def harmon(model):
    decayed = [p for p in model.parameters() if p.ndim > 1]
    flat = [p for p in model.parameters() if p.ndim == 1]
    groups = [dict(params=flat, weight_decay=0.0), dict(params=decayed, weight_decay=0.1)]
    return OptimWrapper(torch.optim.AdamW(groups, lr=0.01))


PER_TENSOR = dict(bias_decay_mult=0, custom_keys=dict(head=dict(lr_mult=3)))


@pytest.mark.parametrize(
    ('theirs', 'ours'),
    [
        (lambda m: build(m, 'Default'), lambda m: build(m, 'Grouped')),
        (lambda m: build(m, 'Default', **PER_TENSOR), lambda m: build(m, 'Grouped', **PER_TENSOR)),
        (harmon, lambda m: build(m, 'MAR')),
    ],
)
@pytest.mark.parametrize('frozen', [False, True])
def test_nameless_state_goes_on_as_it_would_have(theirs, ours, frozen):
    def start(model, make):
        wrapper = make(model)
        return wrapper, CosineAnnealingLR(wrapper, end=8, eta_min_ratio=0.1)

    def go(model, wrapper, scheduler):
        for _ in range(3):
            update(model, wrapper)
            scheduler.step()

    model = ToyNet()
    model.blocks[0].requires_grad_(not frozen)
    wrapper, scheduler = start(model, theirs)
    go(model, wrapper, scheduler)
    switched = copy.deepcopy(model)
    new_wrapper, new_scheduler = start(switched, ours)
    new_wrapper.load_state_dict(saved(wrapper))
    new_scheduler.load_state_dict(scheduler.state_dict())
    go(model, wrapper, scheduler)
    go(switched, new_wrapper, new_scheduler)
    assert_same_weights(switched, model, 1e-6)
    assert new_wrapper.param_groups[-1]['lr'] == pytest.approx(wrapper.param_groups[-1]['lr'])


def test_a_stock_scheduler_reaches_every_group_after_one_group_became_many():
    model = ToyNet()
    wrapper = build(model, 'Default')
    scheduler = CosineAnnealingLR(wrapper, end=4)
    update(model, wrapper)
    scheduler.step()
    other = build(model)
    other_scheduler = CosineAnnealingLR(other, end=4)
    other.load_state_dict(saved(wrapper))
    other_scheduler.load_state_dict(scheduler.state_dict())
    update(model, other)
    other_scheduler.step()
    groups = other.optimizer.param_groups
    assert [g['lr'] for g in groups] == pytest.approx([0.005 * g['lr_scale'] for g in groups])


def test_another_librarys_scheduler_must_be_registered_to_resume_with_another_lr():
    class TimmLike:
        def __init__(self, optimizer):
            self.optimizer = optimizer
            self.base_values = [g.setdefault('initial_lr', g['lr']) for g in optimizer.param_groups]

    model = ToyNet()
    wrapper, other = (build(model, 'MAR', dict(type='AdamW', lr=lr)) for lr in (0.1, 0.2))
    scheduler, other_scheduler = TimmLike(wrapper.optimizer), TimmLike(other.optimizer)
    update(model, wrapper)
    other.load_state_dict(saved(wrapper))
    other_scheduler.base_values = scheduler.base_values
    with pytest.raises(ConfigError, match='register_schedulers'):
        update(model, copy.deepcopy(other))
    Controller.of(other).register_schedulers(other_scheduler)
    update(model, other)
    assert other_scheduler.base_values == [0.2, 0.2]


def test_nameless_state_in_an_unknown_order_is_refused():
    model = ToyNet()
    backwards = OptimWrapper(torch.optim.AdamW(list(model.parameters())[::-1]))
    update(model, backwards)
    with pytest.raises(ConfigError, match='no names.*embed.weight'):
        build().load_state_dict(backwards.state_dict())
    with pytest.raises(ConfigError, match='no layout'):
        build().load_state_dict(torch.optim.AdamW(model.head.parameters()).state_dict())


class CountsInGroups(torch.optim.SGD):
    def step(self, closure=None):
        for group in self.param_groups:
            group['step'] = group.get('step', 0) + 1


def test_counters_in_groups_are_progress_and_old_options_are_not():
    optimizer = dict(type=CountsInGroups, lr=0.1)
    _, wrapper = trained('MAR', optimizer, custom_keys=dict(head=dict(fix_lr=1)))
    other = build(None, 'LayerDecay', optimizer)
    other.load_state_dict(saved(wrapper))
    assert {(g['step'], 'fix_lr' in g) for g in other.optimizer.param_groups} == {(3, False)}


def test_a_group_added_by_the_script_keeps_its_state():
    def with_extra():
        wrapper, extra = build(), torch.ones(2, requires_grad=True)
        wrapper.optimizer.add_param_group(dict(params=[extra]))
        return wrapper, extra

    wrapper, extra = with_extra()
    wrapper.update_params(extra.sum())
    other, other_extra = with_extra()
    other.load_state_dict(saved(wrapper))
    assert other.optimizer.state[other_extra]['exp_avg'].tolist() == pytest.approx([0.1, 0.1])


def test_the_stock_optimizer_can_load_our_state():
    model, wrapper = trained('Grouped')
    stock = torch.optim.AdamW(model.parameters())
    stock.load_state_dict(wrapper.optimizer.state_dict())
    assert stock.state[model.head.bias]['step'] == 3


@pytest.mark.parametrize(
    ('kind', 'option', 'key'),
    [
        ('AdamW', dict(amsgrad=True), 'max_exp_avg_sq'),
        ('RMSprop', dict(centered=True), 'grad_avg'),
        ('RMSprop', dict(momentum=0.9), 'momentum_buffer'),
        ('SGD', dict(momentum=0.9), 'momentum_buffer'),
    ],
)
def test_an_option_that_needs_a_moment_may_be_turned_on(kind, option, key):
    model, before = trained(optimizer=dict(type=kind, lr=0.01))
    wrapper = build(model, optimizer=dict(type=kind, lr=0.01, **option))
    wrapper.load_state_dict(saved(before))
    update(model, wrapper)
    assert wrapper.optimizer.state[model.head.weight][key].any()
