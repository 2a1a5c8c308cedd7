import json
import math
import re
import signal
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from mmengine.hooks import Hook
from mmengine.model import BaseModel
from mmengine.registry import HOOKS, MODELS
from processes import ROOT, run_ranks
from torch import nn
from toy_runs import VALIDATION, ToyData, ToyNet, by_iteration, loader, optim, write_config

from mmoptim_ext.cli import main
from mmoptim_ext.cli.find_lr.plot import draw
from mmoptim_ext.cli.find_lr.suggestion import Curve, has_diverged, suggest_lr

INPUTS = ToyData().inputs.double().numpy()
HESSIAN = 2 * INPUTS.T @ INPUTS / len(INPUTS)
LIMIT = 2 / np.linalg.eigvalsh(HESSIAN).max()  # above this lr, gradient descent diverges
SHORT = ['--start', '1e-4', '--stop', '1e-2', '--steps', '12']
LRS = np.geomspace(1e-7, 10, 200)


@MODELS.register_module(force=True)
class LeastSquares(BaseModel):
    """`ToyData`'s target is the sum of its inputs, so the best weights are all 1."""

    def __init__(self, scale=1.0, nan_from=None, nan_at=()):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(4, dtype=torch.float64))
        self.scale, self.nan_from, self.nan_at, self.calls = scale, nan_from, nan_at, 0

    def forward(self, inputs, target=None, mode='loss'):
        loss = self.scale * (inputs.double() @ (self.weight - 1)).pow(2).mean()
        self.calls += 1
        is_last_rank = not torch.distributed.is_initialized() or torch.distributed.get_rank() == 1
        is_nan = self.nan_from is not None and self.calls > self.nan_from and is_last_rank
        return {'loss': loss * math.nan if is_nan or self.calls in self.nan_at else loss}


@MODELS.register_module(force=True)
class TwoLeastSquares(BaseModel):
    forward = None

    def __init__(self):
        super().__init__()
        self.gentle, self.steep = LeastSquares(), LeastSquares(scale=100.0)

    def train_step(self, data, optim_wrapper):
        losses = {}
        for name, scale in (('gentle', 1), ('steep', 100)):
            loss = getattr(self, name)(**data)['loss']
            optim_wrapper[name].update_params(loss)
            losses[f'loss_{name}'] = loss.detach() / scale
        return losses


@HOOKS.register_module(force=True)
class SweepWitness(Hook):
    """Notes what each iteration has used."""

    lrs, weights = [], []

    def before_train(self, runner):
        SweepWitness.lrs, SweepWitness.weights = [], []

    def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        named = dict(runner.model.named_parameters())
        groups = runner.optim_wrapper.optimizer.param_groups
        lr = {p: group['lr'] for group in groups for p in group['params']}
        self.lrs.append({name: lr[p] for name, p in named.items()})
        SweepWitness.on_sigterm = signal.getsignal(signal.SIGTERM)
        SweepWitness.checkpoints = list(Path(runner.work_dir).glob('*.pth'))
        self.weights.append({name: p.detach().clone() for name, p in named.items()})


WITNESS = dict(type='SweepWitness')


def sgd(lr=0.01, **wrapper):
    return dict(optimizer=dict(type='SGD', lr=lr), **wrapper)


def least_squares(folder, **overrides):
    defaults = dict(
        custom_imports=dict(imports=['mmoptim_ext', 'toy_runs', __name__]),
        model=dict(type='LeastSquares'),
        optim_wrapper=sgd(),
        train_dataloader=loader(24),
    )
    return write_config(folder / 'c.py', **defaults | overrides)


def two_optimizers(folder, **overrides):
    wrappers = dict(constructor='GroupedOptimWrapperConstructor', gentle=sgd(1e-9), steep=sgd(2e-9))
    model = dict(type='TwoLeastSquares')
    return least_squares(folder, model=model, optim_wrapper=wrappers, **overrides)


def descent(lrs, scale=1.0):
    """The losses of gradient descent on `LeastSquares`, in closed form."""
    curvatures, axes = np.linalg.eigh(scale * HESSIAN)
    shrink = np.cumprod(1 - np.outer([0, *lrs[:-1]], curvatures), axis=0)
    return (shrink * axes.sum(axis=0)) ** 2 @ curvatures / 2


def find(capsys, path, *flags):
    assert main(['find-lr', path, '--json', *flags]) == 0
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize('scale', [0.3, 1000.0])
def test_least_squares_stops_past_the_limit_and_suggests_below_it(tmp_path, capsys, scale):
    path = least_squares(tmp_path, model=dict(type='LeastSquares', scale=scale))
    found = find(capsys, path, '--stop', '100')
    assert list(found) == ['lr', 'loss', 'suggestion']
    assert found['lr'] == pytest.approx(np.geomspace(1e-7, 100, 200)[: len(found['lr'])])
    assert found['loss'] == pytest.approx(descent(found['lr'], scale), rel=1e-4, abs=1e-9)
    assert LIMIT / scale < found['lr'][-1] < 20 * LIMIT / scale
    assert LIMIT / scale / 10 < found['suggestion'] < LIMIT / scale / 2


@pytest.mark.parametrize('runner_type', ['Runner', 'FlexibleRunner'])
@pytest.mark.parametrize('loop', [{}, by_iteration(5)], ids=['epochs', 'iterations'])
def test_a_step_is_an_update_and_the_lr_is_before_auto_scaling(tmp_path, capsys, runner_type, loop):
    sampler = dict(type='InfiniteSampler' if loop else 'DefaultSampler', shuffle=False)
    settings = dict(
        runner_type=runner_type,
        train_dataloader=loader(8) | dict(sampler=sampler),
        optim_wrapper=sgd(accumulative_counts=3),
        auto_scale_lr=dict(enable=True, base_batch_size=2),
    )
    found = find(capsys, least_squares(tmp_path, **loop | settings), *SHORT)
    assert found['loss'] == pytest.approx(descent(4 * np.geomspace(1e-4, 1e-2, 12)), rel=1e-5)


def test_clipping_and_load_from_are_kept(tmp_path, capsys):
    torch.save(dict(state_dict=dict(weight=torch.full([4], 3.0))), tmp_path / 'start.pth')
    path = least_squares(
        tmp_path,
        load_from=str(tmp_path / 'start.pth'),
        optim_wrapper=sgd(clip_grad=dict(max_norm=0.5)),
        custom_hooks=[WITNESS],
    )
    found = find(capsys, path, *SHORT)
    assert found['loss'][0] == pytest.approx(4 * descent([0])[0])
    moves = torch.stack([step['weight'] for step in SweepWitness.weights]).diff(dim=0).norm(dim=1)
    assert moves.tolist() == pytest.approx([lr / 2 for lr in found['lr'][1:]], rel=1e-4)


def test_precision_is_kept(tmp_path, capsys):
    amp = optim(wrapper=dict(type='AutocastOptimWrapper', dtype='bfloat16'))
    half = find(capsys, write_config(tmp_path / 'half.py', optim_wrapper=amp), *SHORT)['loss']
    full = find(capsys, write_config(tmp_path / 'full.py'), *SHORT)['loss']
    assert half != full
    assert half == pytest.approx(full, rel=0.05)


def test_groups_keep_their_ratios_and_an_absolute_lr_stays(tmp_path, capsys):
    rules = [dict(match='norm', lr=0.01)]  # the same as the base, and so as the head's
    path = write_config(tmp_path / 'c.py', optim_wrapper=optim(rules=rules), custom_hooks=[WITNESS])
    found = find(capsys, path, *SHORT)
    for name, factor in {'embed.weight': 1 / 16, 'blocks.2.bias': 1 / 2, 'head.weight': 1}.items():
        used = [step[name] for step in SweepWitness.lrs]
        assert used == pytest.approx([factor * lr for lr in found['lr']])
    assert {step['norm.weight'] for step in SweepWitness.lrs} == {0.01}


def test_the_stock_constructors_groups_keep_their_ratios(tmp_path, capsys):
    wrapper = sgd(paramwise_cfg=dict(custom_keys={'weight': dict(lr_mult=5)}))
    found = find(capsys, least_squares(tmp_path, optim_wrapper=wrapper), *SHORT)
    assert found['loss'] == pytest.approx(descent(5 * np.array(found['lr'])), rel=1e-5)


def test_tensors_that_would_be_released_later_take_part(tmp_path, capsys):
    wrapper = optim(rules=[dict(match='embed', freeze_until=1000)])
    path = write_config(tmp_path / 'c.py', optim_wrapper=wrapper, custom_hooks=[WITNESS])
    find(capsys, path, *SHORT)
    assert not torch.equal(SweepWitness.weights[0]['embed.weight'], ToyNet().embed.weight)


@pytest.mark.parametrize('runner_type', ['Runner', 'FlexibleRunner'])
def test_only_training_plays_a_part_and_no_file_is_left(tmp_path, capsys, monkeypatch, runner_type):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tempfile, 'tempdir', str(tmp_path))
    plain = write_config(tmp_path / 'plain.py', runner_type=runner_type, randomness=dict(seed=None))
    backend = dict(type='LocalVisBackend', save_dir='pictures')
    busy = write_config(
        tmp_path / 'busy.py',
        runner_type=runner_type,
        resume=True,
        param_scheduler=dict(type='CosineAnnealingMomentum', T_max=2, by_epoch=False),
        default_hooks=dict(checkpoint=dict(type='CheckpointHook', interval=1, out_dir='saved')),
        custom_hooks=[
            dict(type='LrWdAnnealingHook', final_weight_decay=5),
            dict(type='EarlyStoppingHook', monitor='toy/loss'),
            dict(type='SafeResumeHook'),
        ],
        visualizer=dict(type='Visualizer', vis_backends=[backend]),
        **VALIDATION | dict(val_evaluator=dict(type='NoSuchMetric')),
    )
    assert main(['train', plain, '--cfg-options', 'train_cfg.max_epochs=1']) == 0
    capsys.readouterr()

    def files():
        paths = [p for p in tmp_path.rglob('*') if 'torchinductor' not in str(p)]
        return {path: path.is_file() and path.read_bytes() for path in paths}

    before = files()
    assert find(capsys, busy, *SHORT) == find(capsys, plain, *SHORT)
    assert files() == before


def test_the_printed_option_trains_at_the_suggestion(tmp_path, capsys):
    path = least_squares(tmp_path, custom_hooks=[WITNESS])
    picture = tmp_path / 'new' / 'lr.png'
    assert main(['find-lr', path, '--start', '1e-4', '--steps', '50', '--plot', str(picture)]) == 0
    output = capsys.readouterr()
    headline, option = output.out.splitlines()
    assert '%' in output.err
    assert picture.read_bytes().startswith(b'\x89PNG')
    assert main(['train', path, *option.split()]) == 0
    assert headline == f'Suggested lr: {SweepWitness.lrs[0]["weight"]:g} (the config has 0.01)'


def test_an_unread_key_is_warned_of_once(tmp_path, monkeypatch):
    warnings = []
    monkeypatch.setattr('mmoptim_ext.cli.runners.warn', warnings.append)
    assert main(['find-lr', two_optimizers(tmp_path, log_config=dict(interval=5)), *SHORT]) == 0
    (warning,) = warnings
    assert "does not read the top-level key 'log_config'" in warning


def test_several_optimizers_are_swept_in_turn(tmp_path, capsys):
    assert main(['find-lr', two_optimizers(tmp_path), '--json', '--steps', '100']) == 0
    output = capsys.readouterr()
    found = json.loads(output.out)
    assert list(found) == ['gentle', 'steep']
    for name, scale in (('gentle', 1), ('steep', 100)):
        own = descent(found[name]['lr'], scale) / scale
        assert found[name]['loss'] == pytest.approx(own + own[0], rel=1e-3)
        assert LIMIT / scale / 10 < found[name]['suggestion'] < LIMIT / scale
        assert f'optim_wrapper.{name}.optimizer.lr={found[name]["suggestion"]:g}' in output.err


@pytest.mark.parametrize(
    ('flags', 'advice'),
    [
        (['--start', '1e-12', '--stop', '1e-9'], 'does not fall'),
        (['--start', '3', '--stop', '100'], 'no clear fall'),
        (['--start', '1e-5', '--stop', '1e-2'], 'still falling'),
    ],
)
def test_no_answer_is_invented_and_the_advice_widens_the_range(tmp_path, capsys, flags, advice):
    command = ['find-lr', least_squares(tmp_path), '--steps', '50', *flags]
    assert main(command) == 0
    text = capsys.readouterr().out
    assert text.startswith('No suggestion.')
    assert advice in text
    advised = {flag: float(value) for flag, value in re.findall(r'(--\w+) ([\de+-]+)', text)}
    if advice == 'no clear fall':
        assert advised['--start'] < LIMIT / 100
    else:
        assert advised['--stop'] > float(flags[3])


@pytest.mark.parametrize('nan_from', [0, 1, 7])
def test_a_loss_that_is_not_finite_ends_the_sweep(tmp_path, capsys, nan_from):
    path = least_squares(
        tmp_path,
        model=dict(type='LeastSquares', nan_from=nan_from),
        optim_wrapper=optim('Grouped', wrapper=dict(clip_grad=dict(max_norm=1))),
    )
    found = find(capsys, path, *SHORT, '--plot', str(tmp_path / 'lr.svg'))
    assert (len(found['lr']), len(found['loss']), found['suggestion']) == (nan_from, nan_from, None)


@pytest.mark.parametrize('accumulation', [1, 2])
@pytest.mark.parametrize('guard', [dict(skip_bad_updates=True), dict(clip_grad=dict(max_norm=1e9))])
def test_the_sweep_goes_past_batches_that_training_would_skip(
    tmp_path, capsys, guard, accumulation
):
    wrapper = sgd(
        constructor='GroupedOptimWrapperConstructor', accumulative_counts=accumulation, **guard
    )
    model = dict(type='LeastSquares', nan_at=(1, 5, 6, 9))
    found = find(capsys, least_squares(tmp_path, model=model, optim_wrapper=wrapper), *SHORT)
    assert found['loss'] == pytest.approx(descent(np.geomspace(1e-4, 1e-2, 12)), rel=1e-5)


def test_a_bad_batch_with_no_guard_is_not_taken_for_a_rise(tmp_path, capsys):
    path = least_squares(tmp_path, model=dict(type='LeastSquares', nan_at=(30,)))
    assert main(['find-lr', path]) == 0
    assert 'If a bad batch is the cause' in capsys.readouterr().out


def test_the_guard_does_not_hide_divergence(tmp_path, capsys):
    guard = dict(skip_bad_updates=dict(max_in_a_row=1, spike_sigmas=1))
    wrapper = sgd(constructor='GroupedOptimWrapperConstructor', **guard)
    path = least_squares(tmp_path, optim_wrapper=wrapper)
    found = find(capsys, path, '--start', '1e-3', '--stop', '100', '--steps', '60')
    assert found['loss'] == pytest.approx(descent(found['lr']), rel=1e-4, abs=1e-9)
    assert found['loss'][-1] > 4 * found['loss'][0]


def test_nothing_is_saved_on_a_signal_or_by_the_clock(tmp_path, capsys):
    hooks = [dict(type='SafeResumeHook', save_every_minutes=1e-9), WITNESS]
    find(capsys, least_squares(tmp_path, custom_hooks=hooks), *SHORT)
    assert SweepWitness.on_sigterm == signal.getsignal(signal.SIGTERM)
    assert not SweepWitness.checkpoints


def on_two_ranks(path):
    flags = '--json', '--launcher', 'pytorch', *SHORT
    statuses, output = run_ranks(2, ROOT / 'tools/find_lr.py', path, *flags, timeout=120)
    assert statuses == [0, 0], output
    (line,) = [line for line in output.splitlines() if line.startswith('{')]
    return json.loads(line)


@pytest.mark.parametrize('runner_type', ['Runner', 'FlexibleRunner'])
def test_ranks_average_the_loss_and_stop_together(tmp_path, runner_type):
    model = dict(type='LeastSquares', nan_from=9)  # on one rank only
    path = least_squares(tmp_path, model=model, runner_type=runner_type)
    expected = descent(np.geomspace(1e-4, 1e-2, 12)[:9])
    assert on_two_ranks(path)['loss'] == pytest.approx(expected, rel=1e-5)


def test_several_optimizers_on_two_ranks(tmp_path):
    wrapper = dict(type='MMSeparateDistributedDataParallel')
    found = on_two_ranks(two_optimizers(tmp_path, model_wrapper_cfg=wrapper))
    own = descent(found['gentle']['lr'])
    assert found['gentle']['loss'] == pytest.approx(own + own[0], rel=1e-4)
    assert found['steep']['loss'][0] == found['gentle']['loss'][0]


@pytest.mark.parametrize(
    ('flags', 'overrides', 'message'),
    [
        (['--start', '0'], {}, '--start must be a number in (0, inf)'),
        (['--stop', 'inf'], {}, '--stop must be a number'),
        (['--start', '1', '--stop', '0.1'], {}, '--stop must be above --start'),
        (['--steps', '3'], {}, '--steps must be a whole number, 10 or more'),
        (['--plot', 'lr.pgn'], {}, "Did you mean '.png'?"),
        ([], dict(train_cfg=None), "has no 'train_cfg'"),
        ([], dict(optim_wrapper=dict(optimizer='SGD')), "'optimizer' that is a dict"),
        ([], dict(optim_wrapper=sgd('fast')), 'optimizer.lr must be a number'),
        ([], dict(optim_wrapper=optim('Grouped', rules=[dict(match='*', lr=1)])), 'absolute lr'),
    ],
)
def test_mistakes(tmp_path, capsys, flags, overrides, message):
    assert main(['find-lr', least_squares(tmp_path, **overrides), *flags]) == 2
    assert message in capsys.readouterr().err


def test_load_from_cannot_run_code(tmp_path, capsys):
    state = LeastSquares().state_dict()
    torch.save(
        dict(state_dict=state, meta=dict(home=Path('x'), call=print)), tmp_path / 'start.pth'
    )
    path = least_squares(tmp_path, load_from=str(tmp_path / 'start.pth'))
    assert main(['find-lr', path, *SHORT]) == 2
    assert '--trust-checkpoint' in capsys.readouterr().err
    assert len(find(capsys, path, *SHORT, '--trust-checkpoint')['lr']) == 12


def valley(centre):
    return 3 - 2 * np.exp(-(np.log10(LRS / centre) ** 2))


@pytest.mark.parametrize('seed', range(10))
def test_noise_spikes_and_units_hardly_move_the_suggestion(seed):
    random = np.random.default_rng(seed)
    centre = 10 ** random.uniform(-4, -1)
    losses = valley(centre) + random.normal(0, 0.3, 200) + 50 * (random.random(200) < 0.02)
    lr = suggest_lr(Curve(LRS, losses, diverged=False)).lr
    assert centre / 3 / 1.5 < lr < centre / 3 * 1.5
    assert suggest_lr(Curve(LRS, losses * 1e-6 - 1e-4, diverged=False)).lr == lr


def test_noise_alone_seldom_suggests_or_stops():
    random = np.random.default_rng(0)
    noise = random.normal(size=(50, 200)).tolist() + random.chisquare(2, size=(50, 200)).tolist()
    assert sum(suggest_lr(Curve(LRS, losses, False)).lr is not None for losses in noise) <= 2
    assert sum(any(has_diverged(losses[:n]) for n in range(200)) for losses in noise) <= 5


@pytest.mark.parametrize(
    ('losses', 'expected'),
    [
        ([2] * 10 + [1] * 10 + [4.1] * 4, True),
        ([2] * 10 + [1] * 10 + [3.9] * 4, False),
        ([2] * 10 + [1] * 10 + [900] * 3, False),  # a spike
        ([2] * 10 + [1e-9] * 10 + [1e-3] * 4, False),  # noise near a loss of 0
        ([-1] * 10 + [-2] * 14, False),
        ([-1] * 10 + [-2] * 10 + [5] * 4, True),
    ],
)
def test_divergence(losses, expected):
    assert has_diverged(losses) == expected


def test_the_plot_marks_both_lrs_and_leaves_out_the_blow_up():
    losses = [*valley(3e-3)[:-5], *[1e9] * 5]
    (axes,) = draw({'': Curve(LRS, losses, diverged=True)}, {'': 0.02}).axes
    marks = {line.get_label(): line.get_xdata()[0] for line in axes.lines[2:]}
    assert marks == {'suggestion: 0.001': 0.001, 'config: 0.02': 0.02}
    assert axes.get_ylim()[0] < 1 < 3 < axes.get_ylim()[1] < 6
