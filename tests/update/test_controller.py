import copy
import pickle

import pytest
import torch
from mmengine.optim import CosineAnnealingLR, OptimWrapper, OptimWrapperDict
from toy_runs import NormNet, ToyData, ToyNet, assert_same_weights, build, update

from mmoptim_ext import WarmupAnnealingLR
from mmoptim_ext.update.controller import Controller
from mmoptim_ext.update.part import Part

HELD = [dict(match='embed', freeze_until=2)]
COPIERS = [copy.deepcopy, lambda things: pickle.loads(pickle.dumps(things))]


class Diary(Part):
    def __init__(self):
        self.events, self.loaded = [], None

    def on_start(self):
        self.events.append('start')

    def before_update(self):
        self.events.append(f'before {self.controller.clock.update}')

    def before_step(self):
        self.events.append('step')

    def after_update(self):
        self.events.append(f'after {self.controller.clock.update}')

    def state_dict(self):
        return dict(events=len(self.events))

    def load_state_dict(self, state):
        self.loaded = state


def step_bare(model, optimizer):
    model(**torch.utils.data.default_collate(list(ToyData(4))))['loss'].backward()
    optimizer.step()
    optimizer.zero_grad()


@pytest.mark.parametrize('constructor', ['MAR', 'Default'])
@pytest.mark.parametrize('kind', ['OptimWrapper', 'AutocastOptimWrapper'])
def test_parts_see_each_update_once_whoever_steps(constructor, kind):
    model = ToyNet()
    wrapper = build(model, constructor, None, dict(type=kind, accumulative_counts=2))
    diary = Controller.of(wrapper).add(Diary())
    update(model, wrapper, 2)
    step_bare(model, wrapper.optimizer)
    assert diary.events == ['start', 'before 0', 'step', 'after 1', 'before 1', 'step', 'after 2']


def test_a_parts_state_travels_with_the_optimizers():
    wrappers = build(), build(), build()
    first, second = (Controller.of(wrapper).add(Diary()) for wrapper in wrappers[:2])
    first.events = [1, 2, 3]
    wrappers[1].load_state_dict(wrappers[0].state_dict())
    assert second.loaded == dict(events=3)
    wrappers[1].load_state_dict(wrappers[2].state_dict())
    assert second.loaded == {}


def test_a_part_of_your_own_comes_after_freezing_and_before_clipping():
    controller = Controller.of(build())
    controller.add(Diary())
    order = [*controller.parts]
    assert order.index('freezing') + 1 == order.index('Diary') < order.index('clipping')


def test_freeze_until_holds_when_a_script_steps_the_bare_optimizer():
    model = ToyNet()
    optimizer = build(model, rules=HELD).optimizer
    for _ in range(2):
        step_bare(model, optimizer)
    assert torch.equal(model.embed.weight, ToyNet().embed.weight)
    step_bare(model, optimizer)
    assert not torch.equal(model.embed.weight, ToyNet().embed.weight)


@pytest.mark.parametrize('copier', COPIERS)
@pytest.mark.parametrize('scheduler', [WarmupAnnealingLR, CosineAnnealingLR])
@pytest.mark.parametrize(
    'optimizer',
    [
        dict(type='AdamW', lr=0.01),
        dict(type='FastLamb', lr=0.01),
        dict(type='ZeroShardedOptimizer', optimizer_type='SGD', lr=0.01, momentum=0.9),
    ],
)
def test_a_copy_trains_and_resumes_as_the_original_does(copier, scheduler, optimizer):
    def go(model, wrapper, scheduler, steps):
        for _ in range(steps):
            update(model, wrapper)
            scheduler.step()

    model = ToyNet()
    wrapper = build(model, 'LayerDecay', optimizer, dict(clip_grad=dict(max_norm=1)), rules=HELD)
    original = model, wrapper, scheduler(wrapper, end=9)
    go(*original, 1)
    copied, before = copier(original), copy.deepcopy(model)
    go(*copied, 3)
    assert_same_weights(model, before)
    go(*original, 3)
    assert_same_weights(model, copied[0])
    copied[1].load_state_dict(build(ToyNet(reverse=True), 'MAR', optimizer).state_dict())
    assert not copied[1].optimizer.state


def test_detaching_leaves_nothing_behind():
    model = ToyNet()
    wrapper = build(model, 'MAR', None, dict(clip_grad=dict(max_norm=1)))
    update(model, wrapper)
    Controller.of(wrapper).detach()
    stock = OptimWrapper(torch.optim.AdamW(model.parameters()), clip_grad=dict(max_norm=1))
    assert vars(wrapper.optimizer).keys() == vars(stock.optimizer).keys()
    assert vars(wrapper).keys() - vars(stock).keys() == {'plan'}
    assert wrapper.clip_func is stock.clip_func
    assert not any(group['fused'] for group in wrapper.optimizer.param_groups)
    update(model, wrapper)


def test_detaching_releases_held_statistics():
    model = NormNet()
    wrapper = build(model, 'MAR', rules=[dict(match='norm', freeze_until=9, freeze_stats=True)])
    update(model, wrapper)
    Controller.of(wrapper).detach()
    update(model, wrapper, 2)
    assert model.norm.num_batches_tracked == 2
    assert vars(model.norm).keys() == vars(NormNet().norm).keys()
    assert not model.norm._forward_hooks and not model.norm._forward_pre_hooks


def test_one_part_serves_all_optimizers_of_a_dict():
    models = dict(a=ToyNet(), b=ToyNet())
    wrappers = OptimWrapperDict(**{name: build(model) for name, model in models.items()})
    diary = Controller.of(wrappers).add(Diary())
    for name in 'aba':
        update(models[name], wrappers[name])
    assert [e for e in diary.events if 'after' in e] == ['after 1', 'after 1', 'after 2']
    Controller.of(wrappers).remove(diary)
    assert not any('Diary' in controller.parts for controller in Controller.of(wrappers).values())
    Controller.of(wrappers).detach()
    assert not any('step' in vars(wrapper) for wrapper in wrappers.values())


def test_an_optimizer_may_move_to_another_wrapper():
    model = ToyNet()
    first = build(model, rules=HELD)
    second = OptimWrapper(first.optimizer, accumulative_counts=2)
    clock = Controller.of(second).clock
    update(model, second, 2)
    update(model, first)
    assert clock.update == 2
    assert torch.equal(model.embed.weight, ToyNet().embed.weight)


def test_a_part_that_is_added_after_loading_gets_its_state():
    class OtherDiary(Diary):
        pass

    first, second = build(), build()
    for part in (Diary(), OtherDiary()):
        Controller.of(first).add(part).events = [1, 2]
    second.load_state_dict(first.state_dict())
    assert Controller.of(second).add(Diary()).loaded == dict(events=2)
    assert Controller.of(second).add(OtherDiary()).loaded == dict(events=2)
