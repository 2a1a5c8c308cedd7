import copy
import functools
import pickle

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import CheckpointFunction, checkpoint
from toy_runs import ToyNet, assert_same_weights, build, optim, train, update

import mmoptim_ext
from mmoptim_ext import ConfigError

CLIP = dict(clip_grad=dict(max_norm=0.01))
SGD = dict(type='SGD', lr=0.1, momentum=0.9, weight_decay=0.1)


def test_a_frozen_tensor_has_no_gradient_no_state_and_never_moves():
    model = ToyNet()
    wrapper = build(model, rules=[dict(match=['embed', 'blocks.0'], freeze=True)])
    update(model, wrapper, 3)
    assert torch.equal(model.embed.weight, ToyNet().embed.weight)
    assert not model.embed.weight.requires_grad
    assert len(wrapper.optimizer.state) == len(list(model.parameters())) - 4


def test_held_gradients_have_no_share_in_clipping():
    models = ToyNet(), ToyNet()
    for model, how in zip(models, (dict(freeze=True), dict(freeze_until=5))):
        update(model, build(model, 'MAR', SGD, CLIP, rules=[dict(match='blocks', **how)]), 3)
    assert_same_weights(*models)


@pytest.mark.parametrize('optimizer', [None, SGD])
def test_freeze_until_counts_updates_not_iterations(optimizer):
    model = ToyNet()
    rules = [dict(match='embed', freeze_until=2)]
    wrapper = build(model, 'MAR', optimizer, dict(accumulative_counts=3), rules=rules)
    update(model, wrapper, 8)
    assert torch.equal(model.embed.weight, ToyNet().embed.weight)
    update(model, wrapper)
    assert not torch.equal(model.embed.weight, ToyNet().embed.weight)


@pytest.mark.parametrize('runner_type', ['Runner', 'FlexibleRunner'])
@pytest.mark.parametrize('epoch', [1, 2])
def test_the_count_survives_a_resume(tmp_path, runner_type, epoch):
    overrides = dict(
        runner_type=runner_type,
        optim_wrapper=optim('MAR', SGD, CLIP, rules=[dict(match='blocks', freeze_until=9)]),
        param_scheduler=dict(type='CosineAnnealingLR', by_epoch=False),
    )
    whole = train(tmp_path, **overrides)
    assert_same_weights(train(tmp_path / 'b', tmp_path / f'epoch_{epoch}.pth', **overrides), whole)


@pytest.mark.parametrize(
    ('how', 'batches_seen'),
    [
        (dict(freeze=True), 5),
        (dict(freeze=True, freeze_stats=True), 0),
        (dict(freeze_until=2, freeze_stats=True), 3),
    ],
)
@pytest.mark.parametrize('affine', [True, False])
def test_batch_norm_statistics_move_unless_they_are_held(how, batches_seen, affine):
    stem = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2, affine=affine))
    model = nn.ModuleDict(dict(stem=stem, head=nn.BatchNorm1d(2)))
    wrapper = build(model, 'MAR', rules=[dict(match='stem', **how)])
    for _ in range(5):
        model.train()
        wrapper.update_params(model.head(model.stem(torch.randn(4, 2))).sum())
    assert (stem[1].num_batches_tracked, model.head.num_batches_tracked) == (batches_seen, 5)


def test_plain_groups_change_no_model_and_refuse_what_they_cannot_carry():
    model = ToyNet()
    groups = mmoptim_ext.param_groups(model, 0.1, rules=dict(exclude='head', freeze=True))
    assert [group['param_names'] for group in groups] == [['head.weight', 'head.bias']]
    assert model.embed.weight.requires_grad
    with pytest.raises(ConfigError, match='freeze_until'):
        mmoptim_ext.param_groups(model, 0.1, rules=dict(match='head', freeze_until=3))


@pytest.mark.parametrize('by_model_too', [False, True])
@pytest.mark.parametrize('frozen', [['embed'], ['embed', 'blocks.0']])
def test_checkpointed_blocks_train_behind_a_frozen_stem(frozen, by_model_too):
    if 'apply' in vars(CheckpointFunction):  # an earlier test has frozen something
        del CheckpointFunction.apply
    plain, model = ToyNet(), ToyNet()
    model.embed.requires_grad_(not by_model_too)
    for block in model.blocks:
        block.forward = functools.partial(checkpoint, block.forward, use_reentrant=True)
    for net in (model, plain):
        update(net, build(net, rules=[dict(match=frozen, freeze=True)]), 3)
    assert_same_weights(model, plain)
    assert not torch.equal(model.blocks[1].weight, ToyNet().blocks[1].weight)
    assert not model.embed.weight.requires_grad


@pytest.mark.parametrize(
    'carry', [lambda m: m, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))]
)
@pytest.mark.parametrize(
    ('rules', 'batches_seen'), [([], 5), ([dict(match='0', freeze_until=2, freeze_stats=True)], 3)]
)
def test_a_new_optimizer_replaces_the_hold_on_statistics(carry, rules, batches_seen):
    model = nn.Sequential(nn.BatchNorm1d(2), nn.Linear(2, 2))
    build(model, 'MAR', rules=[dict(match='0', freeze_until=9, freeze_stats=True)])
    model = carry(model)
    wrapper = build(model, 'MAR', rules=rules)
    for _ in range(5):
        wrapper.update_params(model(torch.randn(4, 2)).sum())
    assert model[0].num_batches_tracked == batches_seen


def test_a_copy_of_the_wrapper_counts_for_itself():
    model = ToyNet()
    wrapper = build(model, rules=[dict(match='embed', freeze_until=2)])
    start = model.embed.weight.clone()
    for pair in (copy.deepcopy((model, wrapper)), (model, wrapper)):
        update(*pair, times=2)
        assert torch.equal(pair[0].embed.weight, start)
        update(*pair)
        assert not torch.equal(pair[0].embed.weight, start)
