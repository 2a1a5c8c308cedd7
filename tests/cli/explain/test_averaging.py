"""What `explain` says of a weight average."""

import pytest
from explained import ExplainedNet, config, wrapper
from mmengine.registry import MODELS


@MODELS.register_module(force=True)
class HalfAdapterNet(ExplainedNet):
    def __init__(self, quirk=None):
        super().__init__()
        self.bfloat16()

    def state_dict(self, *args, **kwargs):
        whole = super().state_dict(*args, **kwargs)
        return {key: value for key, value in whole.items() if 'stem' not in key}


@pytest.fixture
def remarks(read):
    def remarks(hook, *flags, accumulation=1, **rest):
        cfg = config(wrapper() | dict(accumulative_counts=accumulation), custom_hooks=[hook])
        _, data = read(cfg | rest, *flags)
        return ' '.join(data.get('notes', ())), ' '.join(data['warnings'])

    return remarks


@pytest.mark.parametrize(
    ('hook', 'expected'),
    [
        (dict(type='FastEMAHook', momentum=0.01), '100 updates, or 0.4 epochs'),
        (dict(type='FastEMAHook', momentum=0.01, interval=2), '200 updates, or 0.8 epochs'),
        (dict(type='EMAHook', momentum=0.01), '25 updates, or 0.1 epochs'),
        # After 1,000 updates its momentum is 100 / (100 + 999).
        (dict(type='FastEMAHook', ema_type='MomentumAnnealingEMA'), '11 updates'),
    ],
)
def test_the_horizon_in_updates_and_epochs(remarks, hook, expected):
    notes, warnings = remarks(hook, '--iters-per-epoch', '1000', accumulation=4)
    assert f'horizon of {expected}' in notes
    assert not warnings


def test_a_run_that_is_too_short(remarks):
    hook, length = dict(type='FastEMAHook', momentum=1e-4), dict(by_epoch=False, max_iters=10_000)
    notes, warnings = remarks(hook, train_cfg=length)
    assert 'debiases' in notes and not warnings
    hook['debias'] = False
    _, warnings = remarks(hook, train_cfg=length)
    assert 'make up 37% of the average at the end. Raise the momentum to 0.0005' in warnings
    _, warnings = remarks(hook | dict(begin_epoch=3), '--iters-per-epoch', '10000')
    assert 'still make up 14%' in warnings
    assert not remarks(hook, '--iters-per-epoch', '10000')[1]


def test_nothing_is_guessed_without_the_length_of_an_epoch(remarks):
    notes, warnings = remarks(dict(type='FastEMAHook', momentum=1e-4))
    assert '10,000 updates. Pass --iters-per-epoch' in notes
    assert not warnings
    notes, _ = remarks(dict(type='EMAHook', ema_type='StochasticWeightAverage'))
    assert 'averages over the whole run' in notes


@pytest.mark.parametrize(
    ('rest', 'expected'),
    [
        (dict(model=dict(type='HalfAdapterNet')), 'torch.bfloat16 weights stands still'),
        (dict(model=dict(type='HalfAdapterNet')), 'leaves out stem.weight, stem.bias'),
        (dict(runner_type='FlexibleRunner', strategy=dict(type='FSDP2Strategy')), 'sharded'),
        (dict(runner_type='FlexibleRunner', launcher='pytorch'), 'FlexibleRunner under DDP'),
    ],
)
def test_where_the_stock_hook_fails_it_names_the_word_to_change(remarks, rest, expected):
    _, warnings = remarks(dict(type='EMAHook'), **rest)
    assert expected in warnings
    assert "Change 'EMAHook' to 'FastEMAHook'" in warnings
    assert not remarks(dict(type='FastEMAHook'), **rest)[1]
