"""Checks that run on every rank. test_distributed.py starts the ranks; they share one start-up.

Usage: distributed_cases.py FOLDER CASE...
"""

import copy
import datetime
import sys
import traceback
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from processes import run_ranks
from torch import nn
from toy_runs import (
    VALIDATION,
    ToyData,
    ToyNet,
    assert_same_weights,
    build,
    loader,
    optim,
    train,
    update,
    write_config,
)

from mmoptim_ext import ConfigError, MAROptimWrapperConstructor
from mmoptim_ext.cli import main

OPTIMIZERS = dict(
    adamw=dict(type='AdamW', lr=0.01, weight_decay=0.1),
    sgd=dict(type='SGD', lr=0.1, momentum=0.9, nesterov=True, weight_decay=0.1),
    lamb=dict(type='FastLamb', lr=0.01, weight_decay=0.1, max_weight_norm=1.0),
)
CLIP = dict(clip_grad=dict(max_norm=0.5))
HOOKS = [dict(type='SafeResumeHook'), dict(type='ZeroCheckpointHook')]
SCHEDULE = dict(type='WarmupAnnealingLR', warmup=2, by_epoch=False)


def sharded(optimizer):
    return optimizer | dict(type='ZeroShardedOptimizer', optimizer_type=optimizer['type'])


def run(folder, resume_from=None, **overrides):
    """Each global batch has the same 12 samples, whether on 1, 2 or 3 ranks."""
    settings = dict(
        train_dataloader=loader(
            12 // (dist.get_world_size() if dist.is_initialized() else 1), shuffle=False
        ),
        custom_hooks=HOOKS,
        param_scheduler=SCHEDULE,
    )
    if dist.is_initialized():
        wrapper = dict(type='MMDistributedDataParallel', device_ids=None)
        settings |= dict(launcher='pytorch', model_wrapper_cfg=wrapper)
    runner = train(folder, resume_from, **settings | overrides)
    if dist.is_initialized():
        dist.barrier()
    return runner


def ddp_matches_one_process(folder):
    rules = [dict(match='blocks.0', freeze=True), dict(match='embed', freeze_until=3)]
    for name in ('Grouped', 'MAR', 'LayerDecay', 'DCN', 'CLIP'):
        wrapper = optim(name, OPTIMIZERS['sgd'], CLIP, rules=rules)
        model = run(folder / name, optim_wrapper=wrapper, param_scheduler=None).model.module
        assert not model.blocks[0].weight.requires_grad
        alone = ToyNet()
        lone_wrapper = build(alone, name, OPTIMIZERS['sgd'], CLIP, rules=rules)
        data = torch.utils.data.DataLoader(ToyData(), 12)
        for batch in [*data] * 4:
            lone_wrapper.update_params(alone(**batch)['loss'])
        assert_same_weights(model, alone, 1e-6)
        assert torch.equal(model.blocks[0].weight, ToyNet().blocks[0].weight)


def freezing_discards_where_ddp_cannot_be_rebuilt(folder):
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

    model = nn.parallel.DistributedDataParallel(ToyNet())
    model.register_comm_hook(None, allreduce_hook)
    update(model, build(model, rules=[dict(match='embed', freeze=True)]), 3)
    assert model.module.embed.weight.grad is None
    assert torch.equal(model.module.embed.weight, ToyNet().embed.weight)


def a_released_stem_is_averaged_and_resumes(folder):
    overrides = dict(
        model=dict(type='FrozenStem'),
        optim_wrapper=optim(optimizer=sharded(OPTIMIZERS['sgd']), wrapper=CLIP),
        custom_hooks=[*HOOKS, dict(type='Releases')],
    )
    whole = run(folder / 'a', **overrides).model.module
    held = optim(optimizer=OPTIMIZERS['sgd'], wrapper=CLIP)
    held['paramwise_cfg']['rules'] = [dict(match='embed', freeze_until=2)]
    assert_same_weights(whole, run(folder / 'b', optim_wrapper=held).model.module, 1e-6)
    resumed = run(folder / 'c', folder / 'a/epoch_2.pth', **overrides)
    assert_same_weights(resumed.model.module, whole)


def each_rank_resumes_its_own_random_state(folder):
    overrides = dict(
        model=dict(type='ToyNet', dropout=0.3),
        randomness=dict(seed=0, diff_rank_seed=True),
        optim_wrapper=optim(
            optimizer=sharded(OPTIMIZERS['adamw']), rules=[dict(match='embed', freeze_until=5)]
        ),
        default_hooks=dict(
            checkpoint=dict(type='CheckpointHook', interval=2, save_best='toy/loss')
        ),
        **VALIDATION,
    )
    whole = run(folder / 'a', **overrides)
    assert_same_weights(run(folder / 'b', folder / 'a/epoch_2.pth', **overrides), whole)


def zero_matches_unsharded(folder):
    for name, optimizer in OPTIMIZERS.items():
        plain = run(folder / f'plain_{name}', optim_wrapper=optim('LayerDecay', optimizer, CLIP))
        wrapper = optim('LayerDecay', sharded(optimizer), CLIP)
        assert_same_weights(run(folder / name, optim_wrapper=wrapper), plain, 1e-6)
        resumed = run(folder / 'again', folder / f'plain_{name}/epoch_2.pth', optim_wrapper=wrapper)
        assert_same_weights(resumed, plain, 1e-6)


def zero_resumes_from_two_ranks(folder):
    earlier = folder.parent / 'zero_matches_unsharded'
    for name, optimizer in OPTIMIZERS.items():
        for choice in (sharded(optimizer), optimizer):
            wrapper = optim('LayerDecay', choice, CLIP)
            resumed = run(folder / name, earlier / name / 'epoch_2.pth', optim_wrapper=wrapper)
            model = getattr(resumed.model, 'module', resumed.model)
            assert_same_weights(model, earlier / name / 'epoch_4.pth', 1e-5)


def zero_halves_the_state(folder):
    model = nn.Sequential(*(nn.Linear(16, 16) for _ in range(8)), nn.Linear(4, 4).double())
    wrapper = build(model, 'MAR', sharded(OPTIMIZERS['adamw']))
    wrapper.update_params(sum(p.sum() for p in model.parameters()) * (1 + dist.get_rank()))
    held = sum(state['exp_avg'].numel() for state in wrapper.optimizer.state.values())
    assert held / sum(p.numel() for p in model.parameters()) == pytest.approx(0.5, abs=0.01)
    copies = [None, None]
    dist.all_gather_object(copies, model.state_dict())
    torch.testing.assert_close(*copies, rtol=0, atol=0)


def zero_never_saves_stale_state(folder):
    model = ToyNet()
    wrapper = build(model, 'MAR', sharded(OPTIMIZERS['adamw']))
    wrapper.optimizer.consolidate_state_dict()
    update(model, wrapper)
    with pytest.raises(ConfigError, match='ZeroCheckpointHook'):
        wrapper.state_dict()


def flexible_runner_trains_through_the_command(folder):
    folder.mkdir(exist_ok=True)
    path = write_config(
        folder / f'c{dist.get_rank()}.py',
        runner_type='FlexibleRunner',
        optim_wrapper=optim(
            optimizer=sharded(OPTIMIZERS['adamw']), rules=[dict(match='embed', freeze=True)]
        ),
    )
    assert main(['train', path, '--launcher', 'pytorch']) == 0
    dist.barrier()
    assert (
        main(
            [
                'train',
                path,
                '--launcher',
                'pytorch',
                '--work-dir',
                str(folder / 'b'),
                '--resume',
                str(folder / 'run/epoch_2.pth'),
            ]
        )
        == 0
    )
    dist.barrier()
    assert_same_weights(folder / 'b/epoch_4.pth', folder / 'run/epoch_4.pth')


def fsdp1(model, **options):
    from torch.distributed.fsdp import FullyShardedDataParallel

    options = dict(use_orig_params=True, device_id=torch.device('cpu')) | options
    model.blocks[1] = FullyShardedDataParallel(model.blocks[1], **options)
    return FullyShardedDataParallel(model, **options)


def fsdp2(model):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh('cpu', (dist.get_world_size(),))
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh)
    return model


def same_as_unsharded(shard, gather):
    rules = [dict(match='blocks.0', freeze=True), dict(match='embed', freeze_until=2)]
    for optimizer in OPTIMIZERS.values():
        whole, model = ToyNet(), shard(ToyNet())
        wrappers = [build(m, 'LayerDecay', optimizer, CLIP, rules=rules) for m in (whole, model)]
        plans = [[(e.name, e.tensor.shape, e.settings()) for e in w.plan.entries] for w in wrappers]
        assert plans[0] == plans[1]
        update(whole, wrappers[0], 4)
        update(model, wrappers[1], 4)
        torch.testing.assert_close(gather(model), dict(whole.state_dict()), rtol=0, atol=1e-5)


def fsdp1_matches_unsharded(folder):
    same_as_unsharded(fsdp1, lambda model: copy.deepcopy(dict(model.state_dict())))


def fsdp2_matches_unsharded(folder):
    same_as_unsharded(fsdp2, lambda m: {k: v.full_tensor() for k, v in m.state_dict().items()})


def fsdp1_without_original_tensors_is_refused(folder):
    with pytest.raises(ConfigError, match='use_orig_params=True'):
        build(fsdp1(ToyNet(), use_orig_params=False), 'MAR')


def fsdp1_takes_several_optimizers(folder):
    """Each clips by the norm of its own tensors, and the head's lie on one rank."""
    members = dict(
        blocks=dict(optimizer=OPTIMIZERS['lamb'], clip_grad=dict(max_norm=0.1, norm_type='inf')),
        embed=dict(optimizer=OPTIMIZERS['sgd'], **CLIP),
        head=dict(optimizer=OPTIMIZERS['sgd'], **CLIP),
    )
    batch = torch.utils.data.default_collate(list(ToyData(4)))
    whole, model = ToyNet(), fsdp1(ToyNet())
    with pytest.raises(ConfigError, match='the whole wrapped model'):
        build(model.module.head, 'MAR')
    for net in whole, model:
        wrappers = MAROptimWrapperConstructor(members)(net)
        for _ in range(3):
            net(**batch)['loss'].backward()
            for wrapper in wrappers.values():
                wrapper.step()
            net.zero_grad()
    torch.testing.assert_close(
        dict(model.state_dict()), dict(whole.state_dict()), rtol=0, atol=1e-5
    )


def fsdp2_resumes_its_shards(folder):
    models = fsdp2(ToyNet()), fsdp2(ToyNet())
    wrapper = build(models[0], 'MAR')
    update(models[0], wrapper, 2)
    other = build(models[1], 'MAR')
    models[1].load_state_dict(models[0].state_dict())
    other.load_state_dict(copy.deepcopy(wrapper.state_dict()))
    update(models[0], wrapper)
    update(models[1], other)
    assert torch.equal(*(model.head.weight.full_tensor() for model in models))


def run_cases(ranks, folder, *cases, script=__file__, **env):
    statuses, output = run_ranks(ranks, script, folder, *cases, **env)
    failures = [f'{path.stem}:\n{path.read_text()}' for path in folder.glob('*.failed')]
    assert statuses == [0] * ranks, ''.join(failures) + output[-1000:]
    assert all((folder / f'{case}.passed').exists() for case in cases)


def run_named_cases(namespace):
    """A case is the name of a function, with its further arguments after colons."""
    dist.init_process_group('gloo', timeout=datetime.timedelta(seconds=60))
    for case in sys.argv[2:]:
        name, *arguments = case.split(':')
        try:
            namespace[name](Path(sys.argv[1], '-'.join([name, *arguments])), *arguments)
        except BaseException:
            Path(sys.argv[1], f'{case}.failed').write_text(traceback.format_exc())
            raise
        dist.barrier()
        Path(sys.argv[1], f'{case}.passed').touch()
    dist.barrier()  # as our commands do, so that no collective is still running
    dist.destroy_process_group()


if __name__ == '__main__':
    run_named_cases(globals())
