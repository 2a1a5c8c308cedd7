"""Optional: the real DeepSpeed on its CPU back end. scripts/test_deepspeed.sh runs this."""

import importlib.util
import sys
from pathlib import Path

import pytest
import torch
from mmengine._strategy.deepspeed import DeepSpeedOptimWrapper
from processes import run_ranks
from toy_runs import ToyNet, assert_same_weights, build, loader, optim, train


@pytest.mark.skipif(not importlib.util.find_spec('deepspeed'), reason='needs deepspeed')
def test_mar_groups_train_and_resume_under_zero_2(tmp_path):
    for stage in ('ddp', 'whole', 'resumed'):  # MMEngine builds one DeepSpeedStrategy a process
        statuses, output = run_ranks(
            2, __file__, tmp_path, stage, DS_ACCELERATOR='cpu', TORCHDYNAMO_DISABLE='1'
        )
        assert statuses == [0, 0], output[-5000:]
    assert_same_weights(tmp_path / 'whole.pth', tmp_path / 'ddp.pth', 1e-5)
    assert_same_weights(tmp_path / 'resumed.pth', tmp_path / 'whole.pth')


def test_zero_3_shapes_come_from_ds_shape():
    model = ToyNet()
    expected = [group['param_names'] for group in build(model, 'MAR').optimizer.param_groups]
    for param in model.parameters():
        param.ds_shape, param.data = param.shape, param.data.new_empty(0)
    assert [g['param_names'] for g in build(model, 'MAR').optimizer.param_groups] == expected


def test_freeze_until_is_refused():
    wrapper = dict(type='DeepSpeedOptimWrapper')
    with pytest.raises(ValueError, match='freeze_until cannot work under DeepSpeed'):
        build(None, 'MAR', None, wrapper, rules=[dict(match='head', freeze_until=1)])


def on_each_rank(folder, stage):
    torch.distributed.init_process_group('gloo')
    # Whatever the constructor, gloo refuses DeepSpeed's in-place gather while autograd is on.
    DeepSpeedOptimWrapper.step = torch.no_grad()(DeepSpeedOptimWrapper.step)
    strategy = dict(type='DeepSpeedStrategy', zero_optimization=dict(stage=2))
    wrapper = dict(type='DeepSpeedOptimWrapper')
    if stage == 'ddp':
        strategy, wrapper = dict(type='DDPStrategy', model_wrapper=dict(device_ids=None)), None
    runner = train(
        folder / stage,
        folder / 'whole/epoch_2.pth' if stage == 'resumed' else None,
        launcher='pytorch',
        runner_type='FlexibleRunner',
        strategy=strategy,
        optim_wrapper=optim('MAR', wrapper=wrapper),
        train_dataloader=loader(shuffle=False),
        param_scheduler=dict(type='WarmupAnnealingLR', warmup=2, by_epoch=False),
    )
    if runner.rank == 0:
        torch.save(dict(state_dict=runner.model.module.state_dict()), folder / f'{stage}.pth')
    torch.distributed.barrier()


if __name__ == '__main__':
    on_each_rank(Path(sys.argv[1]), sys.argv[2])
