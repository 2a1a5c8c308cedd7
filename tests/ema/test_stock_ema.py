"""MMEngine's own EMAHook beside this package: what we say of it, and what we spare it."""

import pytest
from test_ema import SAFE, SGD, assert_same_file, ema, read, watched
from toy_runs import by_iteration, log_of, make_runner, optim, train

STOCK = ema('EMAHook', update_buffers=True)
CHANGE = "Change 'EMAHook' to 'FastEMAHook'"
WAYS_IN = [
    dict(optim_wrapper=optim(), safe=[]),
    dict(optim_wrapper=SGD, safe=[SAFE]),
    dict(optim_wrapper=optim(), safe=[SAFE]),
]


def run_with(tmp_path, way_in, hook, model):
    hooks = [*way_in['safe'], hook]
    settings = dict(optim_wrapper=way_in['optim_wrapper'], custom_hooks=hooks, **by_iteration(2))
    return make_runner(tmp_path, model=dict(type=model), **settings)


@pytest.mark.parametrize('way_in', WAYS_IN)
def test_an_average_that_stands_still_is_announced_once(tmp_path, way_in):
    runner = run_with(tmp_path, way_in, dict(type='EMAHook'), 'HalfNet')
    runner.train()
    assert log_of(runner).count(f'stands still, from rounding. {CHANGE}') == 1


def test_a_crash_at_the_first_save_is_announced(tmp_path):
    runner = run_with(tmp_path, WAYS_IN[0], STOCK, 'AdapterNet')
    with pytest.raises(KeyError, match='blocks'):
        runner.train()
    assert 'state_dict leaves out blocks.0.weight' in log_of(runner)


@pytest.mark.parametrize(
    ('hook', 'model'),
    [(dict(type='EMAHook'), 'NormNet'), (STOCK, 'HalfNet'), (dict(type='FastEMAHook'), 'HalfNet')],
)
def test_nothing_is_said_where_the_hook_works(tmp_path, hook, model):
    runner = run_with(tmp_path, WAYS_IN[-1], hook, model)
    runner.train()
    assert CHANGE not in log_of(runner)


def guarded(*hooks):
    return dict(
        model=dict(type='NormNet'),
        optim_wrapper=optim(wrapper=dict(accumulative_counts=4, skip_bad_updates=True)),
        custom_hooks=[*hooks, STOCK, dict(type='Watches', nan_at=[5])],
        **by_iteration(12, interval=1),
    )


def test_a_skipped_update_spares_the_averaged_statistics(tmp_path):
    history = watched(train(tmp_path, **guarded())).weights
    # Batches 4 to 7 are skipped. After the last of them, the model's statistics are sound again.
    average = history[0]['norm.running_var']
    for index in (1, 2, 3, 7, 8, 9, 10, 11):
        average = average.lerp(history[index]['norm.running_var'], 0.2)
    assert read(tmp_path / 'iter_12.pth')[0]['norm.running_var'].equal(average)


def test_and_also_after_a_resume_inside_that_window(tmp_path):
    train(tmp_path / 'whole', **guarded(SAFE))
    train(tmp_path / 'resumed', tmp_path / 'whole/iter_5.pth', **guarded(SAFE))
    assert_same_file(tmp_path / 'resumed/iter_12.pth', tmp_path / 'whole/iter_12.pth')
