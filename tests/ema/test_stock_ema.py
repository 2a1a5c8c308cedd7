"""MMEngine's own EMAHook beside this package: where we refuse it, and what we spare it."""

import pytest
from test_ema import SAFE, SGD, assert_same_file, ema, read, watched
from toy_runs import VALIDATION, assert_same_weights, by_iteration, make_runner, optim, train

from mmoptim_ext import ConfigError

STOCK = ema('EMAHook', update_buffers=True)


@pytest.mark.parametrize('runner_type', ['Runner', 'FlexibleRunner'])
@pytest.mark.parametrize(
    ('hook', 'model', 'words'),
    [
        (dict(type='EMAHook'), 'HalfNet', 'stands still, from rounding'),
        (STOCK, 'AdapterNet', 'state_dict leaves out blocks.0.weight'),
        (STOCK, 'SpectralNet', 'turns the -inf in mask into NaN'),
    ],
)
def test_it_is_refused_where_it_cannot_work(tmp_path, hook, model, words, runner_type):
    same = dict(model=dict(type=model), optim_wrapper=SGD, runner_type=runner_type)
    runner = make_runner(tmp_path, custom_hooks=[SAFE, hook], **same)
    with pytest.raises(ConfigError, match=f"{words}.*Change 'EMAHook' to 'FastEMAHook'"):
        runner.train()
    assert runner.iter == 0


def test_a_large_momentum_moves_half_precision_weights(tmp_path):
    train(tmp_path, model=dict(type='HalfNet'), custom_hooks=[SAFE, STOCK], **by_iteration(2))
    assert read(tmp_path / 'iter_2.pth')[1]['steps'] == 2


def test_its_swaps_do_not_merge_an_adapter_into_the_wrong_weights(tmp_path):
    same = dict(model=dict(type='MergingNet'), **VALIDATION, **by_iteration(6, val_interval=2))
    averaging = train(tmp_path / 'ema', custom_hooks=[SAFE, STOCK], **same)
    assert_same_weights(averaging, train(tmp_path / 'plain', **same), 1e-5)


def guarded(*hooks):
    return dict(
        model=dict(type='NormNet'),
        optim_wrapper=optim(wrapper=dict(accumulative_counts=4, skip_bad_updates=True)),
        custom_hooks=[*hooks, STOCK, dict(type='Watches', nan_at=[5])],
        **by_iteration(12, interval=1),
    )


def test_a_skipped_update_spares_the_averaged_statistics(tmp_path):
    history = watched(train(tmp_path, **guarded())).weights
    # Batch 5 is bad, and its window is skipped. No hook ever sees statistics that are not finite.
    average = history[0]['norm.running_var']
    for weights in history[1:]:
        average = average.lerp(weights['norm.running_var'], 0.2)
    assert history[7]['norm.running_var'].equal(history[3]['norm.running_var'])
    assert read(tmp_path / 'iter_12.pth')[0]['norm.running_var'].equal(average)


def test_and_also_after_a_resume_inside_that_window(tmp_path):
    train(tmp_path / 'whole', **guarded(SAFE))
    train(tmp_path / 'resumed', tmp_path / 'whole/iter_5.pth', **guarded(SAFE))
    assert_same_file(tmp_path / 'resumed/iter_12.pth', tmp_path / 'whole/iter_12.pth')
