"""Patterns mean what they meant, and end."""

import fnmatch
import random
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from grouping_toys import Box, plan, values
from torch import nn

from mmoptim_ext import ConfigError
from mmoptim_ext.grouping import plan as plan_module
from mmoptim_ext.grouping.rules import selectors


def test_a_match_is_a_run_of_segments_that_each_fit_their_glob():
    draw = random.Random(0)

    def dotted(letters, most):
        count = draw.randint(1, most)
        return [''.join(draw.choices(letters, k=draw.randint(1, 4))) for _ in range(count)]

    hits = 0
    for _ in range(3000):
        globs, segments = dotted('ab**', 2), dotted('ab', 4)
        starts = range(len(segments) - len(globs) + 1)
        expected = any(all(map(fnmatch.fnmatchcase, segments[i:], globs)) for i in starts)
        assert bool(selectors.with_segments('.'.join(globs), ['.'.join(segments)])) == expected
        hits += expected
    assert 500 < hits < 2500


def test_many_stars_get_an_answer():
    model = Box(**{'a' * 60: (2,), 'a' * 60 + 'b': (2,)})
    found = values(model, 'lr', rules=[dict(match='*a' * 30 + '*b', lr_mult=2)])
    assert list(found.values()) == [1, 2]


def test_a_regex_that_would_never_end_is_refused_and_the_advice_works(monkeypatch):
    monkeypatch.setattr(selectors, '_SECONDS_FOR_A_REGEX', 0.2)
    model = Box(attention_output_projection_of_the_layer=nn.Linear(2, 2))
    with pytest.raises(ConfigError, match='A repeat inside a repeat'):
        plan(model, rules=[dict(regex=r'(\w+\.?)+\.bias$', lr_mult=2)])
    assert signal.getitimer(signal.ITIMER_VIRTUAL) == (0, 0)
    assert signal.getsignal(signal.SIGVTALRM) == signal.SIG_DFL
    found = values(model, 'lr', rules=[dict(regex=r'(\w+\.?)\.bias$', lr_mult=2)])
    assert list(found.values()) == [1, 2]


def test_a_regex_works_in_another_thread():
    with ThreadPoolExecutor(1) as pool:
        found = pool.submit(values, nn.Linear(2, 2), 'lr', rules=[dict(regex='^b', lr_mult=2)])
    assert found.result() == dict(weight=1, bias=2)


def test_too_many_rules_are_refused(monkeypatch):
    monkeypatch.setattr(plan_module, '_MOST_RULES_TIMES_TENSORS', 20)
    with pytest.raises(ConfigError, match='Too many rules for 2 tensors'):
        plan(nn.Linear(2, 2), rules=[dict(lr_mult=1)] * 11)


def test_too_many_selected_tensors_are_refused_before_the_later_rules_run(monkeypatch):
    monkeypatch.setattr(plan_module, '_MOST_EFFECTS', 20)
    broad = [dict(lr_mult=2)] * 10
    assert values(nn.Linear(2, 2), 'lr', rules=broad) == dict(weight=1024, bias=1024)
    later = [dict(match='bias', lr_mult=2), dict(match='absent', lr_mult=2)]
    with pytest.raises(ConfigError, match='20 tensors may be selected'):
        plan(nn.Linear(2, 2), rules=broad + later)


def test_a_tensor_that_several_patterns_find_gets_the_effect_once():
    rules = [dict(match=['bias', 'b*'], regex=['b', 'i'], lr_mult=2)]
    assert values(nn.Linear(2, 2), 'lr', rules=rules) == dict(weight=1, bias=2)
