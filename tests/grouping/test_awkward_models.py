"""Models and configs that trip the stock constructor."""

import copy

import pytest
import torch
import torch.distributed as dist
from grouping_toys import Box, classifier, constructor, plan, values
from mmengine import Config
from mmengine.optim import OptimWrapper, OptimWrapperDict, build_optim_wrapper
from torch import nn

from mmoptim_ext import (
    ConfigError,
    GroupedOptimWrapperConstructor,
    MAROptimWrapperConstructor,
    param_groups,
)

DOTTED = dict(
    custom_keys={'backbone.blocks.0.': dict(decay_mult=2)},
    rules=[dict(match='backbone.blocks.1', lr_mult=3)],
    layer_decay_rate=0.5,
    strict=True,
)


def table(made):
    return [(entry.name, entry.lr, entry.weight_decay) for entry in made.entries]


def tied():
    model = Box(embed=nn.Embedding(4, 4), head=nn.Linear(4, 4))
    model.head.weight = model.embed.weight
    return model


def test_a_tied_tensor_is_in_the_optimizer_once():
    (group,) = constructor(bias_lr_mult=1)(tied()).optimizer.param_groups
    assert group['param_names'] == ['embed.weight', 'head.bias']


def test_a_rule_sees_every_name_of_a_tied_tensor_and_acts_once():
    rules = [dict(match=['head', 'embed'], lr_mult=2), dict(match='head.weight', lr_mult=3)]
    assert values(tied(), 'lr', rules=rules) == {'embed.weight': 6, 'head.bias': 2}


def test_custom_keys_go_by_the_first_name_of_a_tied_tensor():
    lrs = values(tied(), 'lr', custom_keys=dict(head=dict(lr_mult=2)))
    assert lrs == {'embed.weight': 1, 'head.bias': 2}


def test_tensors_that_need_no_gradient_stay_out():
    model = Box(a=nn.Linear(2, 2).requires_grad_(False), b=nn.Linear(2, 2))
    assert list(values(model, 'lr')) == ['b.weight', 'b.bias']


def test_a_child_named_module_is_not_a_wrapper():
    model = Box(module=nn.Linear(2, 2), head=nn.Linear(2, 2))
    assert list(values(model, 'lr')) == [name for name, _ in model.named_parameters()]


def test_ddp_changes_no_name_or_value():
    model = classifier()
    expected = table(plan(model, **DOTTED))
    dist.init_process_group('fake', store=fake_store(), rank=0, world_size=1)
    try:
        wrapped = nn.parallel.DistributedDataParallel(model)
        assert table(plan(wrapped, **DOTTED)) == expected
    finally:
        dist.destroy_process_group()


def fake_store():
    return pytest.importorskip('torch.testing._internal.distributed.fake_pg').FakeStore()


def test_compiling_the_model_or_a_child_changes_no_name_or_value():
    model = classifier()
    expected = table(plan(model, **DOTTED))
    model.backbone.blocks[1] = torch.compile(model.backbone.blocks[1], backend='eager')
    model.backbone = torch.compile(model.backbone, backend='eager')
    assert table(plan(torch.compile(model, backend='eager'), **DOTTED)) == expected


def test_a_module_may_refer_to_its_parent_or_override_named_parameters():
    class Narrow(nn.Linear):
        def named_parameters(self, prefix='', recurse=True):
            return super().named_parameters(prefix, recurse)

    model = classifier()
    expected = table(plan(model, **DOTTED))
    model.head = Narrow(4, 2)
    model.head.parent = model
    assert table(plan(model, **DOTTED)) == expected


def test_a_string_stands_for_a_list_of_one():
    model = classifier()
    short = dict(no_decay_keywords='pos_embed', no_decay_names='head.weight')
    short.update(dcn_keywords='fc1', rules=dict(match='head', exclude='bias', lr_mult=2))
    long = {key: [value] for key, value in short.items()}
    assert table(plan(model, dcn_lr_mult=0.1, **short)) == table(
        plan(model, dcn_lr_mult=0.1, **long)
    )
    assert (
        sum(entry.weight_decay == 0 for entry in plan(model, dcn_lr_mult=0.1, **short).entries) == 2
    )


@pytest.mark.parametrize('recipe', ['Grouped', 'MAR', 'CLIP'])
@pytest.mark.parametrize('name', ['Rprop', 'LBFGS', 'SparseAdam'])
def test_an_optimizer_without_weight_decay_gets_one_group_without_it(recipe, name):
    wrapper = constructor(recipe, dict(type=name, lr=0.1))(nn.Linear(2, 2))
    (group,) = wrapper.optimizer.param_groups
    assert 'weight_decay' not in group


def test_an_absent_weight_decay_or_lr_is_the_optimizers_default():
    rules = [dict(match='bias', decay_mult=2, lr_mult=2)]
    made = plan(nn.Linear(2, 2), optimizer=dict(type='AdamW'), rules=rules)
    assert table(made) == [('weight', 0.001, 0.01), ('bias', 0.002, 0.02)]


def test_absolute_rates_stay_apart_under_a_base_lr_of_zero():
    rules = [dict(match='weight', lr=0.1), dict(match='bias', lr=0.2)]
    lrs = values(nn.Linear(2, 2), 'lr', optimizer=dict(type='SGD', lr=0), rules=rules)
    assert lrs == {'weight': 0.1, 'bias': 0.2}


def test_types_may_be_classes_and_groups_go_to_the_first_argument():
    class Hybrid(torch.optim.SGD):
        def __init__(self, model_params, lr, weight_decay=0.0):
            super().__init__(model_params, lr=lr, weight_decay=weight_decay)

    class Wrapper(OptimWrapper):
        pass

    optimizer = dict(type=Hybrid, lr=0.1, weight_decay=0.5)
    cfg = dict(type=Wrapper, optimizer=optimizer)
    wrapper = MAROptimWrapperConstructor(cfg)(nn.Linear(2, 2))
    assert (type(wrapper), type(wrapper.optimizer)) == (Wrapper, Hybrid)
    assert [group['weight_decay'] for group in wrapper.optimizer.param_groups] == [0, 0.5]


def test_several_optimizers_give_a_wrapper_dict():
    cfg = dict(
        constructor='MAROptimWrapperConstructor',
        generator=dict(optimizer=dict(type='AdamW', lr=0.1, weight_decay=0.5)),
        discriminator=dict(optimizer=dict(type='SGD', lr=0.2), paramwise_cfg=dict(bias_lr_mult=2)),
    )
    model = Box(generator=nn.Linear(2, 2), discriminator=nn.Linear(2, 1))
    wrappers = build_optim_wrapper(model, cfg)
    assert isinstance(wrappers, OptimWrapperDict)
    assert {
        name: [(g['lr'], g['weight_decay']) for g in wrapper.optimizer.param_groups]
        for name, wrapper in wrappers.items()
    } == {'generator': [(0.1, 0), (0.1, 0.5)], 'discriminator': [(0.2, 0), (0.4, 0)]}
    assert wrappers['generator'].optimizer.param_groups[1]['params'][0] is model.generator.weight


def test_building_twice_leaves_the_config_alone_and_gives_the_same_groups():
    cfg = Config(
        dict(
            wrapper=dict(
                optimizer=dict(type='AdamW', lr=0.1), clip_grad=dict(type='value', clip_value=1)
            ),
            paramwise=DOTTED,
        )
    )
    before = copy.deepcopy(cfg.to_dict())
    build = GroupedOptimWrapperConstructor(cfg.wrapper, cfg.paramwise)
    first, second = build(classifier()), build(classifier())
    assert cfg.to_dict() == before
    assert first.clip_func is second.clip_func is nn.utils.clip_grad_value_
    assert first.optimizer.state_dict() == second.optimizer.state_dict()


def test_groups_hold_plain_final_values():
    cfg = Config(dict(custom_keys=dict(bias=dict(lr_mult=2, decay_mult=0, extra=dict(a=1)))))
    groups = param_groups(nn.Linear(2, 2), 0.1, 0.5, custom_keys=cfg.custom_keys)
    assert [{k: v for k, v in group.items() if k != 'params'} for group in groups] == [
        dict(param_names=['weight'], lr=0.1, lr_scale=1, weight_decay=0.5, weight_decay_scale=1),
        dict(
            param_names=['bias'],
            lr=0.2,
            lr_scale=2,
            weight_decay=0,
            weight_decay_scale=0,
            extra=dict(a=1),
        ),
    ]
    assert type(groups[1]['extra']) is dict


def test_a_plain_loop_gets_the_constructors_groups():
    model = classifier()
    built = constructor('MAR', **DOTTED)(model).optimizer.param_groups
    plain = param_groups(model, 1.0, 0.1, 'MAROptimWrapperConstructor', **DOTTED)
    keys = ('param_names', 'lr', 'weight_decay')
    assert [[g[k] for k in keys] for g in plain] == [[g[k] for k in keys] for g in built]


class ByRank(GroupedOptimWrapperConstructor):
    def add_params(self, params, module, **kwargs):
        for name, param in module.named_parameters():
            if 'head' not in name:
                params.append(dict(params=[param], lr=self.base_lr * min(param.ndim, 2)))


def test_groups_from_a_replaced_add_params_are_merged():
    wrapper = ByRank(dict(optimizer=dict(type='SGD', lr=0.1)), dict(own_key=1))(classifier())
    groups = wrapper.optimizer.param_groups
    assert [(group['lr'], len(group['params'])) for group in groups] == [(0.2, 9), (0.1, 15)]
    assert [e.name for e in wrapper.plan.entries if e.frozen] == ['head.weight', 'head.bias']


def test_a_replaced_add_params_keeps_freezing_and_says_which_rules_it_ignores():
    rules = [dict(match='blocks', freeze=True), dict(match='pos_embed', lr_mult=3)]
    cfg = dict(optimizer=dict(type='SGD', lr=0.1))
    made = ByRank(cfg, dict(rules=rules)).plan(classifier())
    assert not any('blocks' in n for group in made.param_groups() for n in group['param_names'])
    assert made.entries[1].reasons == ['set by ByRank.add_params: lr = 0.2']
    with pytest.raises(ConfigError, match=r"so it ignores rules\[1\] \(match='pos_embed'\)"):
        ByRank(cfg, dict(rules=rules, strict=True)).plan(classifier())


def test_add_params_may_not_put_a_tensor_in_two_groups():
    class Twice(GroupedOptimWrapperConstructor):
        def add_params(self, params, module, **kwargs):
            params += [dict(params=module.weight, lr=lr) for lr in (0.1, 0.2)]

    with pytest.raises(ConfigError, match='puts weight in two different groups'):
        Twice(dict(optimizer=dict(type='SGD', lr=0.1)))(nn.Linear(2, 2))
