"""`mmoptim explain`, run as a user runs it, against real Runners and literal values."""

import contextlib
import importlib.util
import itertools
import json
import os
import re
import shutil
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path

import pytest
import torch
from explained import GROUPED, MARKUP, STOCK, ExplainedNet, config, wrapper
from mmengine.config import Config
from mmengine.hooks import Hook
from mmengine.optim import (
    build_optim_wrapper,
)
from mmengine.runner import Runner

from mmoptim_ext.cli import main
from mmoptim_ext.cli.explain import plot, schedule
from mmoptim_ext.cli.explain.build import explain
from mmoptim_ext.cli.explain.phrases import fold

ROOT = Path(__file__).parents[3]


def values(row):
    return pytest.approx((row['lr'], row['weight_decay']))


def test_the_table_of_reasons_counts_only_tensors_that_train(tmp_path, capsys):
    rules = [dict(match='blocks', freeze=True)]
    cfg = config(wrapper('MAROptimWrapperConstructor', rules=rules))
    Config(cfg).dump(tmp_path / 'c.py')
    assert main(['explain', str(tmp_path / 'c.py')]) == 0
    out = capsys.readouterr().out
    assert re.search(r' 2 +a bias: no decay', out) and re.search(r' 12 +rules.*frozen', out)
    assert 'a flat tensor' not in out


def test_json_gives_values_reasons_and_groups(read):
    rules = [dict(match='stem', freeze=True), dict(match='head', lr_mult=10, group='head')]
    rows, data = read(config(wrapper('MAROptimWrapperConstructor', rules=rules)))
    assert list(data) == ['parameters', 'groups', 'warnings']
    assert list(rows) == [name for name, _ in ExplainedNet().named_parameters()]
    assert values(rows['head.bias']) == (0.1, 0)
    assert rows['head.bias']['reasons'] == [
        'a bias: no decay',
        "rules[1] (match='head'): lr x 10, group 'head'",
    ]
    assert (rows['stem.weight']['frozen'], rows['stem.weight']['lr']) == (True, None)
    assert rows['stem.weight']['reasons'] == ["rules[0] (match='stem'): frozen"]
    assert [(g['name'], g['tensors'], g['elements']) for g in data['groups']] == [
        (None, 9, 36),
        (None, 3, 48),
        ('head', 1, 4),
        ('head', 1, 16),
    ]


def test_json_is_pure_when_the_model_prints(read):
    rows, _ = read(config(wrapper(STOCK, bias_lr_mult=2), quirk='prints'))
    assert len(rows) == 16


def test_stock_values_are_read_back_with_their_keys(read):
    cfg = wrapper(STOCK, bias_lr_mult=2, norm_decay_mult=0, custom_keys={'head': dict(lr_mult=5)})
    rows, data = read(config(cfg))
    model = ExplainedNet()
    groups = build_optim_wrapper(model, cfg).optimizer.param_groups
    for (name, _), group in zip(model.named_parameters(), groups, strict=True):
        assert values(rows[name]) == values(group).expected
    assert rows['head.bias']['reasons'] == ["custom_keys['head']: lr x 5"]
    assert rows['blocks.0.0.bias']['reasons'] == ['bias_lr_mult: lr x 2']
    assert rows['blocks.0.1.bias']['reasons'] == ['norm_decay_mult: no decay']
    assert (len(data['groups']), data['warnings']) == (4, [])


@pytest.mark.parametrize(
    ('paramwise_cfg', 'warning'),
    [
        (dict(custom_keys={'haed': dict(lr_mult=5)}), "matches no tensor. Did you mean 'head'?"),
        (dict(custom_keys={'head': dict(lr_mul=5)}), "Did you mean 'lr_mult'?"),
        (dict(norm_decay_mul=0), "ignores paramwise_cfg['norm_decay_mul']. Did you mean"),
        (dict(layer_decay_rate=0.5), f"It works with constructor='{GROUPED}'"),
    ],
)
def test_what_stock_ignores_is_a_warning_and_fails_strict(run, paramwise_cfg, warning):
    cfg = config(wrapper(STOCK, **paramwise_cfg))
    assert warning in run(cfg)
    assert warning in run(cfg, '--strict', status=1)


def test_strict_passes_a_clean_config(run):
    assert 'warning' not in run(config(), '--strict')


def test_tensors_that_stock_forgets_are_a_warning(read):
    rows, data = read(config(wrapper(STOCK), quirk='child named module'))
    assert [name for name, row in rows.items() if not row['frozen']] == [
        'module.weight',
        'module.bias',
    ]
    assert 'leaves stem.weight, stem.bias' in data['warnings'][0]


@pytest.mark.parametrize('constructor', [STOCK, GROUPED])
def test_what_the_model_freezes_in_train_is_frozen(read, constructor):
    rows, _ = read(config(wrapper(constructor), quirk='frozen stem'))
    assert [name for name, row in rows.items() if row['frozen']] == ['stem.weight', 'stem.bias']


def test_another_projects_constructor_is_credited_with_its_own_values(read):
    keys = {'stem': dict(decay_mult=0)}
    cfg = wrapper('PastedConstructor', head_mult=3, custom_keys=keys, bias_lr_mult=2)
    rows, data = read(config(cfg))
    assert values(rows['head.weight']) == (0.03, 0.1)
    assert rows['head.weight']['reasons'] == ['set by PastedConstructor: lr x 3']
    assert values(rows['stem.weight']) == (0.01, 0.1)
    assert data['warnings'] == [
        "PastedConstructor ignores paramwise_cfg['custom_keys'].",
        'bias_lr_mult matches tensors, but PastedConstructor gives none of them its values.',
    ]


@pytest.mark.parametrize('constructor', [GROUPED, 'PastedPairConstructor'])
def test_several_optimizers_keep_the_models_names(read, tmp_path, constructor):
    cfg = dict(
        constructor=constructor,
        blocks=dict(type='AmpOptimWrapper', optimizer=dict(type='SGD', lr=0.5)),
        head=dict(optimizer=dict(type='Adam', lr=0.25)),
    )
    schedulers = dict(blocks=dict(type='StepLR', step_size=1), head=[])
    rows, data = read(config(cfg, param_scheduler=schedulers), '--plot', tmp_path / 'two.svg')
    assert [rows[f'{n}.weight']['lr'] for n in ('stem', 'blocks.0.0', 'head')] == [None, 0.5, 0.25]
    assert [group['wrapper'] for group in data['groups']] == ['blocks', 'head']
    assert data['warnings'] == []


@pytest.mark.parametrize('constructor', [STOCK, GROUPED])
@pytest.mark.parametrize(
    'hardware',
    [
        dict(type='AmpOptimWrapper', loss_scale='dynamic', dtype='float16'),
        dict(type='ApexOptimWrapper', opt_level='O2'),
        dict(type='DeepSpeedOptimWrapper'),
        dict(optimizer=dict(type='AdamW', lr=0.01, fused=True)),
        dict(optimizer=dict(type='ZeroRedundancyOptimizer', optimizer_type='AdamW', lr=0.01)),
        dict(optimizer=dict(type='ZeroShardedOptimizer', optimizer_type='AdamW', lr=0.01)),
    ],
)
def test_gpu_wrappers_and_zero_need_no_hardware(read, constructor, hardware):
    rows, _ = read(config(wrapper(constructor, bias_lr_mult=2) | hardware))
    assert rows['head.bias']['lr'] == 0.02


def test_weights_are_allocated_only_if_the_model_needs_them(run):
    ExplainedNet.devices.clear()
    huge = config(model=dict(type='ExplainedNet', width=2**20))
    assert '5,497,569,673,216' in run(huge)  # 5 matrices and 11 vectors
    assert ExplainedNet.devices == ['meta']
    assert 'it was given weights' in run(config(quirk='reads weights'))
    assert ExplainedNet.devices == ['meta', 'meta', 'cpu']


def test_the_terminal_folds_repeated_blocks(run):
    out = run(config(wrapper('MAROptimWrapperConstructor')))
    assert 'blocks.{0-2}.0.weight' in out
    assert re.search(r'1 +1\.00e-02 +\S+ +0\.1 +5 +80 +\{stem,head\}\.weight', out)
    assert re.search(r'8 +a bias: no decay', out)


@pytest.mark.parametrize('flags', [[], ['--json']])
def test_a_reader_that_leaves_early_is_no_error(save, flags):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, 'w') as pipe, contextlib.redirect_stdout(pipe):
        assert main(['explain', save(config()), *flags]) == 0


def test_names_are_not_read_as_terminal_markup(run):
    assert MARKUP in run(config(quirk='markup'))


def test_folding_loses_no_name():
    def expand(pattern):
        options = []
        for segment in pattern.split('.'):
            runs = [item.split('-') for item in segment.strip('{}').split(',')]
            options.append(
                [
                    x
                    for r in runs
                    for x in (map(str, range(int(r[0]), int(r[1]) + 1)) if r[1:] else r)
                ]
            )
        return ['.'.join(choice) for choice in itertools.product(*options)]

    every = ['.'.join(p) for p in itertools.product('ab', map(str, range(12)), 'xy', 'wb')]
    for seed in range(20):
        keep = torch.rand(len(every), generator=torch.Generator().manual_seed(seed)) < 0.7
        names = ['a', *itertools.compress(every, keep)]
        assert sorted(name for p in fold(names) for name in expand(p)) == sorted(names)


def test_why_shows_the_chain_of_rules(run):
    cfg = config(wrapper('LayerDecayOptimWrapperConstructor', layer_decay_rate=0.5))
    assert run(cfg, '--why', 'blocks.1.*.bias').splitlines() == [
        'blocks.1.{0-1}.bias',
        '    AdamW: lr 0.01, decay 0.1',
        '    a bias: no decay',
        "    layer decay 0.5 ** 2 from the 'blocks' map of the model: lr x 0.25",
        '  = lr 0.0025, decay 0',
    ]


def test_why_takes_part_of_a_name_and_any_name_of_a_tied_tensor(read):
    rows, _ = read(config(quirk='tied'), '--why', 'ead.wei')
    assert [(name, row['tied_to']) for name, row in rows.items()] == [
        ('stem.weight', ['head.weight'])
    ]


@pytest.mark.parametrize(
    ('cfg', 'flags', 'message'),
    [
        (config(), ['--why', 'haed'], "Did you mean 'head'?"),
        (config(), ['--plot', 'lr.pgn'], "Did you mean '.png'?"),
        (config(), ['--iters-per-epoch', '0'], '--iters-per-epoch must be'),
        (config(), ['--html', f'{__file__}/page.html'], 'Cannot write'),
        (config(), ['--diff', 'absent.py'], 'no config file absent.py'),
        (config(model=dict(type='ExplainedNett')), [], "Did you mean 'ExplainedNet'?"),
        (config(wrapper('GroupedOptimWraperConstructor')), [], f"Did you mean '{GROUPED}'?"),
        (config(wrapper() | dict(type='AmpOptimWraper')), [], "Did you mean 'AmpOptimWrapper'?"),
        (config(wrapper(rules=[dict(match='neck', lr_mult=2)])), [], 'selects no tensor'),
        (dict(model=dict(type='ExplainedNet')), [], 'has no `optim_wrapper`'),
    ],
)
def test_a_mistake_is_one_message(run, cfg, flags, message):
    error = run(cfg, *flags, status=2)
    assert message in error
    assert error.count('\n') == 1


def test_a_schedule_that_cannot_be_built_is_a_warning_until_it_is_drawn(run, tmp_path):
    cfg = config(param_scheduler=dict(type='WarmupAnnealingLR', warmup=500))
    assert 'warning: The schedule cannot be built' in run(cfg)
    assert 'by_epoch=False' in run(cfg, '--plot', tmp_path / 'lr.png', status=2)


def test_a_scheduler_that_would_never_step_is_a_warning(run):
    loop = dict(by_epoch=False, max_iters=100)
    cfg = config(param_scheduler=dict(type='StepLR', step_size=10), train_cfg=loop)
    assert 'StepLR would never step' in run(cfg, '--strict', status=1)


def test_a_schedule_that_the_iteration_loop_cuts_short_is_a_warning(run):
    scheduler = dict(type='WarmupAnnealingLR', warmup=1, convert_to_iter_based=True)
    cfg = config(param_scheduler=scheduler, train_cfg=dict(by_epoch=False, max_iters=9000))
    assert 'ends after one pass' in run(cfg, '--strict', status=1)


def test_diff_sees_a_tensor_change_schedule_or_hold_its_statistics(run):
    general = dict(type='WarmupAnnealingLR')
    schedulers = [general, general | dict(curve='constant', groups='own')]
    first, second = (
        config(wrapper(rules=[dict(match=name, group='own')]), param_scheduler=schedulers)
        for name in ('stem', 'head')
    )
    assert 'lr at iteration' in run(first, '--diff', second, status=1)
    first, second = (
        config(wrapper(rules=[dict(match='stem', freeze=True, freeze_stats=held)]))
        for held in (False, True)
    )
    assert 'freeze_stats' in run(first, '--diff', second, status=1)


def test_diff_proves_that_a_migration_changed_nothing(run):
    keys = dict(norm_decay_mult=0, custom_keys={'head': dict(lr_mult=3)})
    rules = [dict(match='head', lr=0.03, group='head'), dict(module='LayerNorm', decay_mult=0)]
    old = config(wrapper(STOCK, **keys))
    assert 'No differences in 16 tensors' in run(old, '--diff', config(wrapper(rules=rules)))


@pytest.mark.parametrize(
    ('rule', 'changes'),
    [
        (dict(lr_mult=2), {'lr': [0.01, 0.02]}),
        (dict(decay_mult=0), {'weight_decay': [0.1, 0]}),
        (dict(freeze=True), {'frozen': [False, True]}),
        (dict(freeze_until=5), {'freeze_until': [0, 5]}),
        (dict(options=dict(betas=[0.5, 0.9])), {'betas': [[0.9, 0.999], [0.5, 0.9]]}),
    ],
)
def test_diff_lists_the_tensors_that_differ(read, rule, changes):
    new = config(wrapper(rules=[dict(match='head.bias', **rule)]))
    _, data = read(config(wrapper(STOCK)), '--diff', new, status=1)
    assert data['differences'] == [{'name': 'head.bias', 'changes': changes}]


def test_strict_covers_both_configs_of_a_diff(run):
    new = config(wrapper(no_decay_keywords='absent'))
    assert 'config1.json: no_decay_keywords' in run(config(), '--diff', new, '--strict', status=1)


def test_diff_sees_another_optimizer_and_another_model(run):
    adam = wrapper() | dict(optimizer=dict(type='Adam', lr=0.01, weight_decay=0.1))
    assert 'optimizer: AdamW -> Adam' in run(config(), '--diff', config(adam), status=1)
    assert 'only in the first\n    head.weight' in run(
        config(), '--diff', config(quirk='tied'), status=1
    )


def test_diff_compares_schedules_by_their_values(run):
    stock = config(param_scheduler=dict(type='CosineAnnealingLR'))
    cosine = config(param_scheduler=dict(type='WarmupAnnealingLR'))
    linear = config(param_scheduler=dict(type='WarmupAnnealingLR', curve='linear'))
    assert 'No differences' in run(stock, '--diff', cosine)
    assert 'lr at iteration' in run(stock, '--diff', linear, status=1)
    longer = stock | dict(train_cfg=dict(by_epoch=True, max_epochs=8))
    assert 'epochs: 4 -> 8' in run(stock, '--diff', longer, status=1)


class Recorder(Hook):
    def __init__(self):
        self.rows = []

    def before_train_iter(self, runner, **_):
        groups = runner.optim_wrapper.optimizer.param_groups
        group_of = {id(p): group for group in groups for p in group['params']}
        self.rows.append(
            {
                name: (group_of[id(p)]['lr'], group_of[id(p)]['weight_decay'])
                for name, p in runner.model.named_parameters()
            }
        )


LAYERED = wrapper('LayerDecayOptimWrapperConstructor', layer_decay_rate=0.5)
ANNEALING = dict(type='LrWdAnnealingHook', warmup_epochs=1, final_weight_decay=0.3)


@pytest.mark.parametrize(
    'cfg',
    [
        config(
            wrapper(STOCK, bias_lr_mult=2, norm_decay_mult=0),
            param_scheduler=[
                dict(type='LinearLR', start_factor=0.1, by_epoch=False, end=3),
                dict(type='MultiStepLR', milestones=[2]),
                dict(type='CosineAnnealingLR', begin=1, eta_min=1e-4, convert_to_iter_based=True),
                dict(type='LinearMomentum', start_factor=0.5),
            ],
        ),
        config(LAYERED, default_hooks=dict(param_scheduler=ANNEALING)),
        config(LAYERED, custom_hooks=[ANNEALING | dict(priority='LOW')]),
        config(
            LAYERED | dict(accumulative_counts=2),
            train_cfg=dict(by_epoch=False, max_iters=20),
            param_scheduler=[
                dict(type='WarmupAnnealingLR', warmup=2, by_epoch=False, per_update=True),
                dict(type='AnnealingWeightDecay', final_weight_decay=0.4, by_epoch=False),
            ],
        ),
    ],
)
def test_the_curves_are_those_of_a_real_run(cfg, tmp_path):
    cfg = Config(cfg)
    explanation = explain(cfg, 'config.py', iters_per_epoch=5)
    [curves] = schedule.simulate(explanation)

    recorder, batches = Recorder(), cfg.train_cfg.get('max_iters', 5)
    runner = Runner(
        work_dir=str(tmp_path),
        train_dataloader=torch.utils.data.DataLoader([{'inputs': torch.ones(4)}] * batches),
        log_level='ERROR',
        **cfg.to_dict() | dict(default_hooks=cfg.get('default_hooks', {}) | dict(checkpoint=None)),
    )
    runner.register_hook(recorder, 'LOWEST')
    runner.train()

    assert curves.iterations.tolist() == list(range(20))
    for column, group in enumerate(explanation.members[0].plan.groups()):
        for entry in group:
            lrs, decays = zip(*(row[entry.name] for row in recorder.rows))
            assert curves.of('lr')[:, column] == pytest.approx(lrs, rel=1e-9)
            assert curves.of('weight_decay')[:, column] == pytest.approx(decays, rel=1e-9)


def test_the_plot_has_a_line_for_each_rate_and_a_point_for_each_layer():
    explanation = explain(Config(config(LAYERED, custom_hooks=[ANNEALING])), 'config.py')
    lr, decay, layers = plot.draw(explanation, schedule.simulate(explanation)).axes
    rates = [0.000625, 0.00125, 0.0025, 0.005, 0.01]
    assert sorted(line.get_ydata().max() for line in lr.lines) == pytest.approx(rates)
    assert [line.get_ydata()[-1] for line in decay.lines] == pytest.approx([0.3, 0])
    assert layers.collections[0].get_offsets()[:, 1].tolist() == pytest.approx(rates)
    labels = [label.get_text() for label in layers.get_xticklabels()]
    assert labels[::-1] == ['stem', 'blocks.0', 'blocks.1', 'blocks.2', 'head']


@pytest.mark.parametrize(('suffix', 'start'), [('png', b'\x89PNG'), ('pdf', b'%PDF')])
def test_a_plot_is_written_and_says_what_it_assumed(run, tmp_path, suffix, start):
    cfg = config(param_scheduler=dict(type='LinearLR', by_epoch=False, end=50), quirk='markup')
    path = tmp_path / 'new' / f'lr.{suffix}'
    assert 'assume 1,000 iterations an epoch' in run(cfg, '--plot', path)
    assert path.read_bytes().startswith(start)


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, text):
        self.texts.append(text)


@pytest.fixture
def page(run, tmp_path):
    cfg = config(wrapper(no_decay_keywords=[MARKUP, '<b>dead']), quirk='markup', train_cfg=None)
    run(cfg, '--html', tmp_path / 'page.html')
    return tmp_path / 'page.html'


def test_the_page_is_self_contained_and_names_stay_text(page):
    parsed = Page(page.read_text(encoding='utf-8'))
    assert MARKUP in parsed.texts
    assert 'b' not in dict(parsed.tags)
    links = [
        value for _, found in parsed.tags for k, value in found.items() if k in ('src', 'href')
    ]
    assert [link.partition(',')[0] for link in links] == ['data:image/svg+xml;base64']


@pytest.mark.skipif(not shutil.which('chromium'), reason='needs chromium')
def test_the_search_box_filters_in_a_browser(page, tmp_path):
    typing = "search.value = 'Blocks.1 bias'; search.dispatchEvent(new Event('input'))"
    page.write_bytes(page.read_bytes() + f'<script>{typing}</script>'.encode())
    command = [
        *('chromium', '--headless', '--disable-gpu', '--disable-quic', '--no-first-run'),
        *('--disable-background-networking', '--disable-component-update', '--disable-sync'),
        *['--no-sandbox'] * (hasattr(os, 'geteuid') and os.geteuid() == 0),
        *(f'--user-data-dir={tmp_path / "profile"}', '--dump-dom', page.as_uri()),
    ]
    dom = subprocess.run(command, capture_output=True, check=True, timeout=120).stdout.decode()
    parsed = Page(dom)
    assert '2 of 17' in parsed.texts
    assert sum('hidden' in attributes for _, attributes in parsed.tags) == 15
    assert MARKUP in parsed.texts


@pytest.mark.skipif(not importlib.util.find_spec('mmseg'), reason='needs the classic stack')
@pytest.mark.parametrize(
    ('name', 'key'),
    [
        ('san/san-vit-b16_coco-stuff164k-640x640.py', 'img_encoder'),
        ('dpt/dpt_vit-b16_8xb2-160k_ade20k-512x512.py', 'norm'),
    ],
)
def test_it_finds_the_dead_keys_that_mmseg_ships(read, name, key):
    configs = Path(importlib.util.find_spec('mmseg').origin).parent / '.mim' / 'configs'
    _, data = read(configs / name, '--strict', status=1)
    assert [w.partition('.')[0] for w in data['warnings']] == [
        f'custom_keys[{key!r}] matches no tensor'
    ]


def test_the_tool_prints_only_json_in_a_process_of_its_own():
    pytest.importorskip('sklearn')
    command = [sys.executable, 'tools/explain.py', 'configs/mar/mar_digits_harmon.py', '--json']
    result = subprocess.run(command, cwd=ROOT, capture_output=True, check=True, timeout=120)
    head = [p for p in json.loads(result.stdout)['parameters'] if 'diffloss' in p['name']]
    assert {row['weight_decay'] for row in head} == {0}


def test_custom_hooks_may_be_one_dict():
    cfg = Config(config(LAYERED, custom_hooks=dict(type='EmptyCacheHook')))
    assert explain(cfg, 'config.py').warnings == []
