"""What `explain` cannot show or compare, it says."""

import importlib.util
import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from explained import GROUPED, STOCK, config, wrapper
from mmengine.config import Config
from mmengine.hooks import Hook, ParamSchedulerHook
from mmengine.logging import MessageHub
from mmengine.optim import (
    DefaultOptimWrapperConstructor,
    LinearLR,
    OptimWrapperDict,
    build_optim_wrapper,
)
from mmengine.registry import HOOKS, MODELS, OPTIM_WRAPPER_CONSTRUCTORS, PARAM_SCHEDULERS
from processes import child_env

from mmoptim_ext.cli.explain import plot, schedule
from mmoptim_ext.cli.explain.build import explain

LAYERED = wrapper('LayerDecayOptimWrapperConstructor', layer_decay_rate=0.5)


@HOOKS.register_module(force=True)
class OwnSchedulerHook(ParamSchedulerHook):
    def __init__(self, factor=1):
        self.factor = factor


@HOOKS.register_module(force=True)
class FixesTheHeadsLrHook(Hook):
    def before_train_iter(self, runner, **_):
        runner.optim_wrapper.optimizer.param_groups[-1]['lr'] = 1


@PARAM_SCHEDULERS.register_module(force=True)
class ReadsTheHubLR(LinearLR):
    def _get_value(self):
        time = MessageHub.get_current_instance().get_info(self.reads) if self.last_step else 0
        return [1 / (1 + time) for _ in self.optimizer.param_groups]

    def __init__(self, *args, reads='iter', **kwargs):
        self.reads = reads
        super().__init__(*args, **kwargs)


@OPTIM_WRAPPER_CONSTRUCTORS.register_module(force=True)
class NumberingConstructor:
    def __init__(self, optim_wrapper_cfg, paramwise_cfg=None):
        self.cfg = optim_wrapper_cfg

    def __call__(self, model):
        return OptimWrapperDict(head_0=build_optim_wrapper(model.head, self.cfg['head']))


@OPTIM_WRAPPER_CONSTRUCTORS.register_module(force=True)
class HalfHeedingConstructor(DefaultOptimWrapperConstructor):
    """It spares biases whatever the keys say, and takes only the lr from `custom_keys`."""

    def add_params(self, params, module):
        self.paramwise_cfg.get('bias_decay_mult')
        for name, param in module.named_parameters():
            own = self.paramwise_cfg['custom_keys'].get(name.split('.')[0], {})
            decay = 0 if name.endswith('bias') else self.base_wd
            lr = self.base_lr * own.get('lr_mult', 1)
            params.append(dict(params=[param], lr=lr, weight_decay=decay))


def with_wrapper(**keys):
    return config(wrapper() | keys)


def with_hook(**hook):
    return config(default_hooks=dict(param_scheduler=hook or None))


def by_iteration(max_iters, **scheduler):
    loop = dict(by_epoch=False, max_iters=max_iters)
    return config(train_cfg=loop, param_scheduler=scheduler and scheduler | dict(by_epoch=False))


def drawn(cfg):
    explanation = explain(Config(cfg), 'config.py')
    curves = schedule.simulate(explanation)
    return curves[0], ' '.join(text.get_text() for text in plot.draw(explanation, curves).texts)


HEAD = dict(head=dict(optimizer=dict(type='SGD', lr=0.1)))
STEPS = dict(param_scheduler=dict(type='StepLR', step_size=1))
SGD = dict(optimizer=dict(type='SGD', lr=0.1, momentum=0.9))
MOMENTUM = dict(param_scheduler=dict(type='StepMomentum', step_size=2, gamma=0.5))


@pytest.mark.parametrize(
    ('old', 'new', 'change'),
    [
        (config(), with_wrapper(clip_grad=dict(max_norm=1)), "clip_grad: - -> {'max_norm': 1}"),
        (config(), with_wrapper(accumulative_counts=4), 'accumulative_counts: 1 -> 4'),
        (config(), with_wrapper(type='AmpOptimWrapper'), 'precision: - -> mixed'),
        (
            with_wrapper(type='AmpOptimWrapper', dtype='float16'),
            with_wrapper(type='AutocastOptimWrapper', dtype='bfloat16', loss_scale=None),
            'dtype: float16 -> bfloat16, loss_scale: - -> None',
        ),
        (config(), config(auto_scale_lr=dict(enable=True, base_batch_size=8)), 'auto_scale_lr: -'),
        (config(), config(strategy=dict(gradient_clipping=1)), 'strategy: - ->'),
        (
            config(dict(HEAD, constructor='NumberingConstructor')),
            config(dict(HEAD, constructor=GROUPED)),
            'optim_wrapper key: head_0 -> head',
        ),
        (
            with_hook(type='OwnSchedulerHook'),
            with_hook(type='OwnSchedulerHook', factor=2),
            'factor',
        ),
        (config(), config(custom_hooks=[dict(type='FixesTheHeadsLrHook')]), 'FixesTheHeadsLrHook'),
        (config(), config(param_scheduler=dict(type='ReduceOnPlateauLR')), 'ReduceOnPlateauLR'),
        (config(**STEPS), with_hook() | STEPS, 'lr at iteration 300: 1e-05 -> 0.01'),
        (config(), config(**MOMENTUM), 'betas at iteration 200: 0.9 -> 0.45'),
        (config(SGD) | MOMENTUM, config(SGD), 'momentum at iteration 200: 0.45 -> 0.9'),
    ],
)
def test_diff_sees_all_that_decides_an_update(run, old, new, change):
    assert change in run(old, '--diff', new, status=1)


def test_diff_takes_a_default_that_is_spelt_out_for_no_difference(run):
    old = with_wrapper(type='AmpOptimWrapper', clip_grad=dict(max_norm=1))
    clip = dict(type='norm', max_norm=1.0, norm_type=2)
    new = with_wrapper(type='AutocastOptimWrapper', loss_scale='dynamic', clip_grad=clip)
    assert run(old, '--diff', new).endswith('No differences in 16 tensors.\n')


@pytest.mark.parametrize(
    ('old', 'new', 'line'),
    [
        (config(), config(train_dataloader=dict(batch_size=2)), 'differently: train_dataloader'),
        (*[with_hook(type='OwnSchedulerHook')] * 2, 'the values that OwnSchedulerHook will set'),
        (by_iteration(10**8), by_iteration(10**8, type='PolyLR'), 'at most 5,000,000 iterations'),
    ],
)
def test_diff_says_what_it_did_not_compare(run, old, new, line):
    out = run(old, '--diff', new)
    assert 'but see below' in out
    assert line in out
    assert line in json.dumps(json.loads(run(old, '--diff', new, '--json')))


@pytest.mark.parametrize(
    ('cfg', 'note'),
    [
        (with_hook(type='OwnSchedulerHook'), 'leave out OwnSchedulerHook'),
        (config(param_scheduler=dict(type='ReduceOnPlateauLR')), 'leave out ReduceOnPlateauLR'),
        (config(**MOMENTUM), 'not drawn: betas'),
        (by_iteration(10**8, type='PolyLR'), 'this run has 100,000,000'),
        (by_iteration(5, type='ReadsTheHubLR', reads='absent'), 'fails outside a real run'),
    ],
)
def test_the_plot_says_what_it_leaves_out(cfg, note):
    assert note in drawn(cfg)[1]


def test_a_scheduler_may_read_the_time_from_the_message_hub():
    before = dict(MessageHub.get_current_instance().runtime_info)
    curves, notes = drawn(by_iteration(5, type='ReadsTheHubLR'))
    assert curves.of('lr')[:, 0].tolist() == [1, 1, 1 / 2, 1 / 3, 1 / 4]
    assert (notes, MessageHub.get_current_instance().runtime_info) == ('', before)


def test_our_schedulers_are_drawn_over_any_length():
    curves, notes = drawn(by_iteration(10**8, type='WarmupAnnealingLR', curve='linear'))
    assert curves.of('lr')[:, 0] == pytest.approx(0.01 * (1 - curves.iterations / 1e8), abs=1e-9)
    assert (curves.iterations[-1], notes) == (10**8 - 1, '')


def test_a_key_is_credited_only_with_the_values_that_it_moves(read):
    keys = dict(bias_decay_mult=0, custom_keys={'head': dict(lr_mult=2, decay_mult=0)})
    rows, data = read(config(wrapper('HalfHeedingConstructor', **keys)))
    by_author = 'set by HalfHeedingConstructor: no decay'
    assert rows['stem.bias']['reasons'] == [by_author]
    assert rows['head.bias']['reasons'] == ["custom_keys['head']: lr x 2", by_author]
    assert rows['head.weight']['reasons'] == ["custom_keys['head']: lr x 2"]
    assert [warning.split()[0] for warning in data['warnings']] == ['bias_decay_mult']


@pytest.mark.parametrize('optim_wrapper', [LAYERED, wrapper(STOCK, bias_lr_mult=2)])
@pytest.mark.parametrize(
    ('scheduler', 'warning'),
    [
        (dict(type='OneCycleLR', eta_max=0.01), 'OneCycleLR'),
        (dict(type='CosineAnnealingLR', eta_min=1e-4), 'eta_min=0.0001'),
        (dict(type='ReduceOnPlateauLR', min_value=1e-4), 'min_value=0.0001'),
    ],
)
def test_an_absolute_value_beside_lr_factors_is_a_warning(run, optim_wrapper, scheduler, warning):
    assert warning in run(config(optim_wrapper, param_scheduler=scheduler), '--strict', status=1)
    run(config(wrapper(norm_decay_mult=0), param_scheduler=scheduler), '--strict')


@pytest.mark.parametrize(
    'scheduler',
    [
        dict(type='CosineAnnealingLR', eta_min_ratio=0.1),
        dict(type='WarmupAnnealingLR', end_ratio=0.1),
    ],
)
def test_the_advised_schedulers_keep_the_factors(scheduler):
    explanation = explain(Config(config(LAYERED, param_scheduler=scheduler)), 'config.py')
    [curves] = schedule.simulate(explanation)
    assert curves.of('lr')[-1] / curves.of('lr')[-1].max() == pytest.approx(
        curves.of('lr')[0] / 0.01
    )
    assert explanation.warnings == []


@pytest.mark.parametrize('name', ['pos_embed', 'cls_token'])
def test_a_decayed_position_table_or_token_is_noted(run, name):
    assert f'get weight decay: {name}.' in run(config(quirk=f'named {name}'), '--strict')
    assert 'note' not in run(config(wrapper(no_decay_names=name), quirk=f'named {name}'))


def test_control_characters_do_not_reach_the_terminal(run):
    name = 'a\x1b[2J\x9b\n\u202e'
    cfg = config(wrapper(rules=[dict(match='head', group=name)]), quirk=f'named {name}')
    for flags, status in (
        ([], 0),
        (['--why', '2J'], 0),
        (['--diff', config()], 1),
        (['--why', 'a2J'], 2),
    ):
        out = run(cfg, *flags, status=status)
        assert out.replace('\n', '').isprintable()
        assert status == 2 or r'a\x1b[2J\x9b\n\u202e' in out


@pytest.mark.parametrize('loader', ['AutoModel', 'BertModel'])
def test_a_pretrained_model_loads_no_weights(read, tmp_path, loader):
    transformers = pytest.importorskip('transformers')
    sizes = dict(hidden_size=4, num_attention_heads=1, intermediate_size=4, vocab_size=8)
    transformers.BertConfig(**sizes).save_pretrained(tmp_path)  # and no weights beside it
    stock = vars(transformers.PreTrainedModel)['from_pretrained']

    @MODELS.register_module(force=True)
    class FromTheHub(torch.nn.Module):
        def __init__(self):
            super().__init__()
            arguments = dict(num_hidden_layers=1, add_pooling_layer=False)
            self.bert = getattr(transformers, loader).from_pretrained(tmp_path, **arguments)

    rows, _ = read(config(model=dict(type='FromTheHub')))
    expected = transformers.BertModel(transformers.BertConfig(**sizes, num_hidden_layers=1), False)
    assert {n: tuple(row['shape']) for n, row in rows.items()} == {
        n: p.shape for n, p in expected.named_parameters('bert')
    }
    assert vars(transformers.PreTrainedModel)['from_pretrained'] is stock


@pytest.mark.skipif(not importlib.util.find_spec('mmpose'), reason='needs the classic stack')
def test_vitpose_is_credited_to_mmposes_namesake():
    """In a process of its own, since importing mmpose takes one of our names."""
    package = Path(importlib.util.find_spec('mmpose').origin).parent
    path = next(package.rglob('td-hm_ViTPose-small_8xb64-210e_coco-256x192.py'))
    command = [sys.executable, '-m', 'mmoptim_ext', 'explain', path, '--json', '--why', 'pos_embed']
    result = subprocess.run(command, env=child_env(), capture_output=True, check=True, timeout=300)
    data = json.loads(result.stdout)
    [reason] = data['parameters'][0]['reasons']
    assert reason == 'set by LayerDecayOptimWrapperConstructor: lr x 0.05498, no decay'
    assert data['groups'][0]['constructor'].startswith('mmpose.')
    assert any('not for our class' in warning for warning in data['warnings'])
