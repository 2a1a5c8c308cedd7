"""FastMuon in real runs, beside the other things that a config may ask for."""

import copy

import pytest
import torch
from mmengine.optim import ConstantMomentum
from test_muon import by_the_formulas, error
from toy_runs import ToyNet, assert_same_weights, build, loader, optim, train, update

from mmoptim_ext import FastMuon

MUON = dict(type='FastMuon', lr=0.01, weight_decay=0.1)
SCHEDULES = [
    dict(type='WarmupAnnealingLR', warmup=3, by_epoch=False),
    dict(type='AnnealingWeightDecay', final_weight_decay=0.2, by_epoch=False),
]


def test_layer_decay_and_a_schedule_reach_each_matrix_of_a_batch(tmp_path):
    one_update = dict(train_dataloader=loader(24), train_cfg=dict(by_epoch=True, max_epochs=1))
    trained = train(
        tmp_path,
        optim_wrapper=optim(optimizer=MUON),
        param_scheduler=dict(type='ConstantLR', factor=0.1, end=5),
        **one_update,
    )
    start = ToyNet()
    start(**next(iter(trained.train_dataloader)))['loss'].backward()
    for before, after, factor in zip(start.blocks, trained.model.blocks, (1 / 8, 1 / 4, 1 / 2)):
        weight = before.weight
        expected = by_the_formulas(weight, [weight.grad], lr=1e-3 * factor, weight_decay=0.1)
        assert error(after.weight - weight, expected - weight.detach()) < 2e-3


def test_accumulation_equals_a_larger_batch(tmp_path):
    def run(size, counts):
        wrapper = optim(optimizer=MUON, wrapper=dict(accumulative_counts=counts))
        return train(
            tmp_path / str(size),
            optim_wrapper=wrapper,
            train_dataloader=loader(size, shuffle=False),
            train_cfg=dict(by_epoch=True, max_epochs=2),
        )

    assert_same_weights(run(6, 2), run(12, 1), 1e-5)


def test_a_run_with_everything_learns_and_resumes_exactly(tmp_path):
    wrapper = dict(type='AutocastOptimWrapper', dtype='bfloat16', clip_grad=dict(max_norm=1.0))
    rules = [
        dict(match='blocks.0', freeze_until=15),
        dict(match='blocks.1', options=dict(split=[4, 2])),
    ]
    settings = dict(
        model=dict(type='ToyNet', dropout=0.1),
        optim_wrapper=optim('LayerDecay', MUON | dict(lr=0.05), wrapper, rules=rules),
        param_scheduler=SCHEDULES,
    )
    whole = train(tmp_path / 'whole', **settings)
    assert_same_weights(
        whole, train(tmp_path / 'again', tmp_path / 'whole/epoch_2.pth', **settings)
    )
    batch = torch.utils.data.default_collate(list(whole.train_dataloader.dataset))
    assert whole.model.eval()(**batch)['loss'] < 0.5 * ToyNet()(**batch)['loss']


def test_a_momentum_schedule_moves_both_momenta():
    model = ToyNet()
    wrapper = build(model, optimizer=MUON)
    ConstantMomentum(wrapper, factor=0.5, by_epoch=False, end=5)
    wrapper.backward(sum(param.sum() for param in model.parameters()))
    wrapper.step()
    state = wrapper.optimizer.state
    assert state[model.blocks[0].weight]['momentum_buffer'].mean() == pytest.approx(1 - 0.95 / 2)
    assert state[model.head.weight]['exp_avg'].mean() == pytest.approx(1 - 0.9 / 2)


def test_and_so_does_one_of_torchs():
    weight = torch.nn.Parameter(torch.zeros(2, 2))
    optimizer, weight.grad = FastMuon([weight]), torch.ones(2, 2)
    torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, 10, base_momentum=0.5, max_momentum=0.75)
    optimizer.step()
    assert optimizer.state[weight]['momentum_buffer'].mean() == pytest.approx(0.25)


def test_a_held_matrix_neither_moves_nor_gathers_momentum():
    model = ToyNet()
    wrapper = build(model, 'MAR', MUON, rules=[dict(match='blocks.1', freeze_until=2)])
    held, start = model.blocks[1].weight, ToyNet().blocks[1].weight
    update(model, wrapper, 2)
    assert torch.equal(held, start) and not wrapper.optimizer.state.get(held)
    update(model, wrapper)
    assert not torch.equal(held, start)


def test_a_bad_update_leaves_no_trace():
    models = ToyNet(), ToyNet()
    for model, has_bad_one in zip(models, (False, True)):
        wrapper = build(model, 'MAR', MUON, dict(skip_bad_updates=True))
        update(model, wrapper, 2)
        if has_bad_one:
            wrapper.update_params(model(torch.ones(1, 4), torch.tensor(torch.inf))['loss'])
        update(model, wrapper, 2)
    assert_same_weights(*models)


def test_a_step_inside_autocast_keeps_its_precision():
    models = ToyNet(), ToyNet()
    for model, enabled in zip(models, (False, True)):
        optimizer = build(model, 'MAR', MUON).optimizer
        for param in model.parameters():
            param.grad = param.detach().cos()
        with torch.autocast('cpu', enabled=enabled):
            optimizer.step()
    assert_same_weights(*models)


def test_state_follows_names_and_stays_float32_beside_bfloat16_weights():
    model, other = ToyNet().bfloat16(), ToyNet(reverse=True).bfloat16()
    wrappers = build(model, 'MAR', MUON), build(other, 'MAR', MUON)
    for param in model.parameters():
        param.grad = torch.randn_like(param)
    wrappers[0].step()
    wrappers[1].load_state_dict(copy.deepcopy(wrappers[0].state_dict()))
    for ours, theirs in zip(model.blocks, other.blocks):
        saved = wrappers[0].optimizer.state[ours.weight]['momentum_buffer']
        loaded = wrappers[1].optimizer.state[theirs.weight]['momentum_buffer']
        assert loaded.dtype is torch.float32 and torch.equal(saved, loaded)


def test_the_step_is_opaque_to_compile_so_a_new_lr_compiles_nothing():
    graphs, models = [], (ToyNet(), ToyNet())

    def backend(graph, _):
        graphs.append(graph)
        return graph

    def train_step(model, wrapper):  # all of this is what MMEngine compiles
        wrapper.update_params(model(inputs, inputs.sum(1))['loss'])

    inputs = torch.randn(8, 4)
    for model, is_compiled in zip(models, (False, True)):
        wrapper = build(model, 'LayerDecay', MUON)
        step = torch.compile(train_step, backend=backend) if is_compiled else train_step
        counts = []
        for _ in range(5):
            for group in wrapper.param_groups:
                group['lr'] *= 0.9
            step(model, wrapper)
            counts.append(len(graphs))
    assert 0 < counts[1] == counts[-1]
    assert not any('bmm' in graph.code for graph in graphs)
    assert_same_weights(*models, 1e-6)
