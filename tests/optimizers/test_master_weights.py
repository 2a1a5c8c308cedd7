"""Half-precision weights follow the float32 run: `optim_wrapper.master_weights`."""

import copy
import datetime
import sys

import pytest
import torch
import torch.distributed as dist
from back_ends import using
from mmengine.registry import MODELS
from mmengine.runner.checkpoint import load_state_dict
from processes import run_ranks
from torch import nn
from toy_runs import (
    VALIDATION,
    Messages,
    ToyNet,
    assert_same_weights,
    build,
    log_of,
    optim,
    train,
    write_config,
)

from mmoptim_ext import ConfigError, load_checkpoint
from mmoptim_ext.cli import main
from mmoptim_ext.kernels.master import REMAINDER

OPTIMIZERS = {
    'AdamW': {},
    'AdamW foreach': dict(foreach=True, amsgrad=True),
    'Adam': {},
    'Adagrad': {},
    'SGD': dict(momentum=0.9),
    'FastLamb': {},
    'FastMuon': dict(ns_dtype='float32'),
}
CLIP = dict(clip_grad=dict(max_norm=1.0))


def settings(case, **more):
    return dict(type=case.split()[0], lr=2e-5, weight_decay=0.5, **OPTIMIZERS[case]) | more


def feed(model, wrapper, steps, size=1.0, shard=lambda grad, param: grad.to(param)):
    """Give gradients that every dtype holds exactly, and that mostly point one way."""
    for step in steps:
        generator = torch.Generator().manual_seed(step)
        for param in model.parameters():
            grad = (torch.randint(-2, 8, param.shape, generator=generator) * size / 8).float()
            param.grad = shard(grad, param)
        wrapper.step()


def assert_rounded(found, exact):
    """A value that lies on a boundary may round either way."""
    found, exact = (torch.cat([p.detach().flatten() for p in ps]) for ps in (found, exact))
    assert (found != exact.to(found.dtype)).float().mean() < 0.005
    torch.testing.assert_close(found.float(), exact, rtol=torch.finfo(found.dtype).eps, atol=1e-7)


@pytest.mark.parametrize('dtype', [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize('size', [1, 0], ids=['gradients', 'decay alone'])
@pytest.mark.parametrize('case', OPTIMIZERS)
def test_weights_are_those_of_the_float32_run_also_across_a_resume(case, size, dtype):
    half = ToyNet(width=16).to(dtype)
    exact, start = copy.deepcopy(half).float(), copy.deepcopy(half)
    feed(exact, build(exact, 'Grouped', settings(case, lr=4e-4), CLIP), range(30), size)
    first = build(half, 'Grouped', settings(case, lr=4e-4), CLIP)
    feed(half, first, range(15), size)
    resumed = copy.deepcopy(half)
    second = build(resumed, 'Grouped', settings(case, lr=4e-4), CLIP)
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    feed(half, first, range(15, 30), size)
    feed(resumed, second, range(15, 30), size)
    assert_rounded(half.parameters(), exact.parameters())
    assert (half.blocks[0].weight != start.blocks[0].weight).float().mean() > 0.2
    assert_same_weights(resumed, half)
    torch.testing.assert_close(*(w.state_dict()['state'] for w in (first, second)), atol=0, rtol=0)


def test_declining_keeps_torchs_numbers_and_memory():
    model = ToyNet().bfloat16()
    plain = copy.deepcopy(model)
    with Messages() as messages:
        wrapper = build(model, 'Grouped', settings('AdamW'), dict(master_weights=False))
    feed(model, wrapper, range(5))
    feed(plain, torch.optim.AdamW(plain.parameters(), lr=2e-5, weight_decay=0.5), range(5))
    assert_same_weights(model, plain, 1e-3)
    state = wrapper.optimizer.state[model.head.weight]
    assert REMAINDER not in state and state['exp_avg'].dtype is torch.bfloat16
    assert 'master weights' not in messages.text


def test_a_model_may_be_cast_after_its_optimizer_is_built():
    half, exact = ToyNet(), ToyNet().bfloat16().float()
    wrapper = build(half, 'Grouped', settings('AdamW foreach'))
    feed(half.bfloat16(), wrapper, range(60))
    feed(exact, build(exact, 'Grouped', settings('AdamW foreach')), range(60))
    assert_rounded(half.parameters(), exact.parameters())


def test_state_from_stock_torch_opens_and_ours_opens_there():
    model = nn.Linear(4, 4, bias=False).bfloat16()
    stock = torch.optim.AdamW(model.parameters())
    feed(model, stock, range(2))
    wrapper = build(model, 'Grouped', settings('AdamW'))
    wrapper.load_state_dict(stock.state_dict())
    feed(model, wrapper, [2])
    assert wrapper.optimizer.state[model.weight]['step'] == 3
    assert wrapper.optimizer.state[model.weight]['exp_avg_sq'].dtype is torch.float32
    stock.load_state_dict(wrapper.state_dict())
    feed(model, stock, [3])
    wrapper.load_state_dict(stock.state_dict())  # torch has cast the remainder, so it is dropped
    feed(model, wrapper, [4])
    assert wrapper.optimizer.state[model.weight]['step'] == 5 and model.weight.isfinite().all()


@pytest.mark.parametrize('name', ['RMSprop', 'NAdam', 'LBFGS'])
def test_an_optimizer_that_would_round_updates_away_is_refused(name):
    with pytest.raises(ConfigError, match=f'{name} has no master weights.*master_weights=False'):
        build(ToyNet().bfloat16(), 'Grouped', dict(type=name, lr=1e-3))
    build(ToyNet().bfloat16(), 'Grouped', dict(type=name, lr=1e-3), dict(master_weights=False))
    build(
        ToyNet().bfloat16().requires_grad_(False).head.float().requires_grad_(),
        'Grouped',
        dict(type=name, lr=1e-3),
    )


def test_an_optimizer_that_compensates_is_left_alone():
    optimi, model = pytest.importorskip('optimi'), ToyNet().bfloat16()
    wrapper = build(model, 'Grouped', dict(type=optimi.AdamW, lr=1e-5))
    feed(model, wrapper, [0])
    assert REMAINDER not in wrapper.optimizer.state[model.head.weight]
    with pytest.raises(ConfigError, match='no master weights'):
        build(model, 'Grouped', dict(type=optimi.AdamW, lr=1e-5, kahan_sum=False))


@MODELS.register_module(force=True)
class BfloatNet(ToyNet):
    def __init__(self):
        super().__init__(width=16)
        self.bfloat16()

    def forward(self, inputs, target=None, mode='loss'):
        return super().forward(inputs.bfloat16(), target, mode)


def test_a_runner_with_an_ema_says_the_cost_and_resumes_exactly(tmp_path, capsys, device):
    cfg = dict(
        model=dict(type='BfloatNet'),
        optim_wrapper=optim('Grouped', settings('AdamW', lr=2e-4), CLIP),
        custom_hooks=[dict(type='SafeResumeHook'), dict(type='FastEMAHook', momentum=0.2)],
        train_cfg=dict(by_epoch=True, max_epochs=3),
    )
    unvalidated = train(tmp_path / 'unvalidated', **cfg)
    whole = train(tmp_path / 'whole', **cfg, **VALIDATION)
    train(tmp_path / 'resumed', tmp_path / 'whole/epoch_1.pth', **cfg, **VALIDATION)
    assert_same_weights(whole, unvalidated)
    files = [load_checkpoint(tmp_path / name / 'epoch_3.pth') for name in ('whole', 'resumed')]
    for key in 'state_dict', 'ema_state_dict':
        torch.testing.assert_close(files[0][key], files[1][key], atol=0, rtol=0)
    load_state_dict(BfloatNet(), files[0]['state_dict'], strict=True)

    cost = 'which cost 0.00567 MB'  # 945 elements, and 2 bytes more in each of three tensors
    assert cost in log_of(whole)
    assert main(['explain', write_config(tmp_path / 'config.py', **cfg)]) == 0
    assert cost in ' '.join(capsys.readouterr().out.split())


def on_two_ranks(sharding, back_end):
    """Follow the unsharded float32 run through a bad update and a whole saved state."""
    from mmoptim_ext import Controller
    from mmoptim_ext.strategies.whole_state import MeshPiece, WholeState

    def sharded(case):
        model = ToyNet(width=7).bfloat16()
        if sharding == 'zero':
            zero = settings(case, lr=2e-3, type='ZeroShardedOptimizer', optimizer_type=case)
            return model, build(model, 'Grouped', zero, CLIP)
        from torch.distributed.fsdp import fully_shard

        fully_shard(model, mesh=dist.init_device_mesh('cpu', (2,)))
        wrapper = build(model, 'Grouped', settings(case, lr=2e-3), CLIP)
        Controller.of(wrapper).add(WholeState({p: MeshPiece(p) for p in model.parameters()}))
        return model, wrapper

    def shard(grad, param):
        grad = grad.bfloat16()
        return grad if sharding == 'zero' else MeshPiece(param).distribute(grad)

    for case in 'AdamW', 'FastLamb', 'FastMuon':
        exact = ToyNet(width=7).bfloat16().float()
        feed(exact, build(exact, 'Grouped', settings(case, lr=2e-3), CLIP), range(3))
        (model, wrapper), (resumed, second) = sharded(case), sharded(case)
        with using(back_end):
            feed(model, wrapper, range(2), shard=shard)
            feed(model, wrapper, [0], float('nan'), shard)
            Controller.of(wrapper).prepare_save()
            dist.broadcast_object_list(saved := [wrapper.state_dict()])
            resumed.load_state_dict(model.state_dict())
            second.load_state_dict(saved[0])
            feed(resumed, second, [2], shard=shard)
        wholes = [p if sharding == 'zero' else p.full_tensor() for p in resumed.parameters()]
        assert_rounded(wholes, exact.parameters())


@pytest.mark.parametrize('sharding', ['zero', 'fsdp2'])
@pytest.mark.parametrize('back_end', ['torch', 'triton'])
def test_under_sharding(sharding, back_end):
    if torch.__version__ < '2.6' and (sharding, back_end) != ('zero', 'torch'):
        pytest.skip('this torch has no FSDP2, and no Triton beside it')
    with using(back_end):  # skips if it is missing
        statuses, output = run_ranks(2, __file__, sharding, back_end)
    assert statuses == [0, 0], output[-5000:]


if __name__ == '__main__':
    dist.init_process_group('gloo', timeout=datetime.timedelta(seconds=120))
    on_two_ranks(*sys.argv[1:])
    dist.barrier()
    dist.destroy_process_group()
