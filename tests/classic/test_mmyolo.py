"""YOLOOptimWrapperConstructor against mmyolo's constructors, under mmyolo's hook."""

import importlib.util

import pytest
import yolo_runs
from processes import run_ranks
from toy_runs import assert_same_weights, log_of, train, write_config
from yolo_runs import HOOK, OURS, V5, V7, settings

from mmoptim_ext import ConfigError
from mmoptim_ext.cli import main

pytestmark = pytest.mark.skipif(not importlib.util.find_spec('mmyolo'), reason='needs mmyolo')
GROUPED = 'GroupedOptimWrapperConstructor'
MISPLACED = dict(norm_decay_mult=0, rules=[dict(match='bias', group='bias', decay_mult=0)])


@pytest.mark.parametrize('name', [V5, V7])
def test_a_run_equals_mmyolos_and_resumes_its_checkpoint(tmp_path, name):
    theirs = train(tmp_path / 'theirs', **settings(name, name == V7), custom_hooks=[])
    ours = train(tmp_path / 'ours', **settings(OURS, name == V7))
    assert ours.recorder.lr == theirs.recorder.lr
    assert ours.recorder.decay == theirs.recorder.decay
    assert_same_weights(ours, theirs)
    assert 'warms group 2' not in log_of(ours)
    for writer in ('theirs', 'ours'):
        in_warm_up = tmp_path / writer / 'epoch_1.pth'
        resumed = train(tmp_path / 'on', in_warm_up, **settings(OURS, name == V7))
        assert_same_weights(resumed, theirs)


def test_on_two_ranks(tmp_path):
    statuses, output = run_ranks(2, yolo_runs.__file__, tmp_path)
    assert statuses == [0, 0], output[-3000:]


def test_with_more_rules_the_biases_still_warm_down(tmp_path):
    rules = [
        dict(match='backbone', exclude='bias', lr_mult=0.1),
        dict(match='head', group='head', exclude='bias'),
    ]
    ours = train(tmp_path / 'ours', **settings(OURS, rules=rules))
    theirs = train(tmp_path / 'theirs', **settings(V5))
    for found, stock in zip(ours.recorder.lr, theirs.recorder.lr, strict=True):
        slow = ('backbone.0.weight', 'backbone.1.weight')
        assert found == pytest.approx(stock | {name: 0.1 * stock[name] for name in slow})
    assert 'warms group 2' not in log_of(ours)


def test_split_biases_are_warned_of(tmp_path):
    ours = train(tmp_path, **settings(OURS, rules=[dict(match='backbone', lr_mult=0.1)]))
    assert 'Rules have split the biases, so backbone.1.bias warm up from 0' in log_of(ours)
    assert {name for name, lr in ours.recorder.lr[0].items() if lr} == {
        'neck.1.bias',
        'head.0.bias',
    }


def test_another_constructor_under_the_hook_is_refused_and_the_advice_works(tmp_path, capsys):
    with pytest.raises(ConfigError, match=f"holds backbone.0.weight.*constructor='{OURS}'"):
        train(tmp_path, **settings(GROUPED, **MISPLACED))
    path = write_config(tmp_path / 'yolo.py', **settings(GROUPED, **MISPLACED))
    assert main(['explain', path, '--strict']) != 0
    assert OURS in capsys.readouterr().out
    assert main(['train', path]) == 2

    first = train(tmp_path, **settings(OURS, **MISPLACED)).recorder.lr[0]
    assert first == {name: 0.1 * name.endswith('bias') for name in first}
    flat = settings(GROUPED, hook=dict(HOOK, warmup_bias_lr=0), **MISPLACED)
    assert set(train(tmp_path, **flat).recorder.lr[0].values()) == {0}
