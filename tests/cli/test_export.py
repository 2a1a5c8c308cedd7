"""`mmoptim export`."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from mmengine.model import BaseModel
from mmengine.registry import DATASETS, MODELS, OPTIMIZERS
from processes import child_env
from safetensors.torch import load_file
from torch import nn
from toy_runs import VALIDATION, NormNet, assert_same_weights, loader, optim, train, weights

from mmoptim_ext.cli import main


def export(*arguments):
    """Return what was written to the last argument."""
    *flags, out = map(str, arguments)
    assert main(['export', *flags, '-o', out]) == 0
    return (
        torch.load(out, weights_only=True)['state_dict'] if out.endswith('.pth') else load_file(out)
    )


def refusal(capsys, *arguments):
    *flags, out = map(str, arguments)
    assert main(['export', *flags, '-o', out]) == 2
    return capsys.readouterr().err


def assert_equal(first, second):
    torch.testing.assert_close(dict(first), dict(second), rtol=0, atol=0)


def saved(path, **tensors):
    torch.save(dict(state_dict=tensors, meta={}), path)
    return path


@pytest.fixture(scope='module')
def plain_run(tmp_path_factory):
    """Stock MMEngine alone has written these checkpoints."""
    folder = tmp_path_factory.mktemp('run')
    wrapper = dict(optimizer=dict(type='AdamW', lr=0.01))
    train(folder, model=dict(type='NormNet'), optim_wrapper=wrapper, custom_hooks=[])
    return folder


@pytest.mark.parametrize('name', ['model.safetensors', 'model.pth'])
def test_the_mean_of_stock_checkpoints(plain_run, tmp_path, name, capsys):
    paths = [plain_run / f'epoch_{epoch}.pth' for epoch in (2, 3, 4)]
    mean = export(*paths, tmp_path / 'new folder' / name)
    assert 'norm.num_batches_tracked' in capsys.readouterr().out
    NormNet().load_state_dict(mean)
    assert_equal(dict(n=mean.pop('norm.num_batches_tracked')), dict(n=torch.tensor(24)))
    for key, tensor in mean.items():
        expected = torch.stack([weights(path)[key] for path in paths]).double().mean(0)
        assert tensor.equal(expected.float()), key
    assert [path.stat().st_mode for path in tmp_path.glob('*/*')] == [paths[0].stat().st_mode]


def test_one_module_in_another_dtype(plain_run, tmp_path):
    path = plain_run / 'epoch_4.pth'
    model = NormNet()
    model.load_state_dict(weights(path))
    norm = export(path, '--prefix', 'norm', '--dtype', 'bfloat16', tmp_path / 'a.safetensors')
    assert_equal(norm, model.norm.bfloat16().state_dict())  # the count stays an integer
    block = export(path, '--prefix', 'blocks.1.', tmp_path / 'a.safetensors')
    assert_equal(block, model.blocks[1].state_dict())


@pytest.mark.parametrize('hook', ['EMAHook', 'FastEMAHook'])
def test_the_averaged_and_the_live_weights(hook, tmp_path):
    hooks = [dict(type='SafeResumeHook'), dict(type=hook, momentum=0.1)]
    train(tmp_path / 'ema', custom_hooks=hooks)
    path, out = tmp_path / 'ema/epoch_4.pth', tmp_path / 'a.pth'
    live = export(path, '--weights', 'live', out)
    assert_equal(live, weights(train(tmp_path / 'none')))
    average = export(path, '--weights', 'ema', out)
    assert not average['head.weight'].equal(live['head.weight'])
    assert_same_weights(out, path)
    assert_equal(export(path, out), average)


def test_a_schedule_free_checkpoint_holds_the_average(tmp_path, capsys):
    OPTIMIZERS.register_module(
        module=pytest.importorskip('schedulefree').AdamWScheduleFree, force=True
    )
    train(tmp_path, optim_wrapper=optim('Grouped', dict(type='AdamWScheduleFree', lr=0.02)))
    path, out = tmp_path / 'epoch_4.pth', tmp_path / 'a.pth'
    assert_equal(export(path, '--weights', 'ema', out), weights(path))
    assert 'has no live weights' in refusal(capsys, path, '--weights', 'live', out)


def test_tied_tensors_views_and_other_entries(tmp_path, capsys):
    whole = torch.arange(12.0).view(3, 4)
    tensors = dict(embed=whole, head=whole, turned=whole.T, row=whole[1], mask=whole > 3)
    tensors |= dict(empty=torch.ones(0), scalar=nn.Parameter(torch.tensor(2.0)))
    path = saved(tmp_path / 'in.pth', **tensors, _extra_state=dict(calls=3))
    assert_equal(export(path, tmp_path / 'a.safetensors'), tensors)
    assert {'head.', '_extra_state.'} <= set(capsys.readouterr().out.split())
    kept = export(path, path, tmp_path / 'a.pth')
    assert_equal(kept, tensors)
    assert kept['head'].data_ptr() == kept['embed'].data_ptr()
    untied = saved(tmp_path / 'untied.pth', **tensors | dict(head=3 * whole))
    assert export(path, untied, tmp_path / 'a.pth')['head'].equal(2 * whole)


def test_bare_weights_in_the_old_format_with_the_prefix_of_ddp(tmp_path):
    path = tmp_path / 'in.pth'
    torch.save({'module.w': torch.ones(2)}, path, _use_new_zipfile_serialization=False)
    assert_equal(export(path, tmp_path / 'a.safetensors'), dict(w=torch.ones(2)))


def test_half_precision_is_summed_without_rounding_or_overflow(tmp_path):
    paths = [saved(tmp_path / f'{i}.pth', w=torch.tensor([6e4, i]).half()) for i in range(9)]
    assert_equal(export(*paths, tmp_path / 'a.pth'), dict(w=torch.tensor([6e4, 4]).half()))


@pytest.mark.parametrize(
    ('second', 'flags', 'words'),
    [
        ({'head.w': torch.ones(3)}, [], 'head.w is (2,) torch.float32 and (3,) torch.float32'),
        ({'head.w': torch.ones(2).half()}, [], 'and (2,) torch.float16'),
        ({'head.w': torch.ones(2), 'b': torch.ones(1)}, [], 'b is missing and (1,)'),
        ({'head.w': torch.full((2,), 1e6)}, ['--dtype', 'float16'], 'head.w has values too large'),
        ({'head.w': torch.ones(2)}, ['--prefix', 'hea'], "Did you mean 'head'?"),
        ({'head.w': torch.ones(2)}, ['--weights', 'ema'], 'has no ema weights'),
        ({}, [], 'has no weights'),
    ],
)
def test_what_does_not_match_is_refused_by_name(second, flags, words, tmp_path, capsys):
    paths = (
        saved(tmp_path / '1.pth', **{'head.w': torch.ones(2)}),
        saved(tmp_path / '2.pth', **second),
    )
    assert words in refusal(capsys, *paths, *flags, tmp_path / 'a.safetensors')
    assert sorted(tmp_path.iterdir()) == list(paths)


def test_no_checkpoint_is_overwritten(tmp_path, capsys):
    path, other = (saved(tmp_path / name, w=torch.ones(2)) for name in ('in.pth', 'other.pth'))
    before = path.read_bytes(), other.read_bytes()
    (tmp_path / 'link.safetensors').symlink_to(path)
    for out in (path, tmp_path / 'link.safetensors'):
        assert 'is also an input' in refusal(capsys, path, out)
    assert 'is a checkpoint of a run' in refusal(capsys, path, other)
    assert 'must end in .safetensors or .pth' in refusal(capsys, path, tmp_path / 'a.bin')
    assert 'is not a checkpoint file' in refusal(capsys, tmp_path, tmp_path / 'a.pth')
    assert (path.read_bytes(), other.read_bytes()) == before


def test_files_go_through_the_restricted_loader(tmp_path, capsys):
    path, out = tmp_path / 'in.pth', tmp_path / 'a.pth'
    torch.save(dict(state_dict=dict(w=torch.ones(2)), meta=dict(data=Path('x'))), path)
    assert '--trust-checkpoint' in refusal(capsys, path, out)
    assert_equal(export(path, '--trust-checkpoint', out), dict(w=torch.ones(2)))
    path.write_bytes(path.read_bytes()[:-40])
    assert 'cut short' in refusal(capsys, path, out)


MEMORY = """
import re, sys
from mmoptim_ext.cli import main
def status(key):
    return 1024 * int(re.search(key + r':\\s+(\\d+)', open('/proc/self/status').read())[1])
before = status('VmRSS')
main(['export', *sys.argv[1:]])
print(status('VmHWM') - before)
"""


@pytest.mark.skipif(not os.path.exists('/proc/self/status'), reason='it needs Linux')
def test_memory_is_little_more_than_the_output(tmp_path):
    """The inputs hold eight times the output, and half of that is weights."""
    path, out = tmp_path / 'in.pth', tmp_path / 'a.safetensors'
    sets = [{f'w{i}': torch.ones(2**18) for i in range(96)} for _ in range(2)]
    torch.save(dict(state_dict=sets[0], optimizer=dict(state=sets[1])), path)
    command = [sys.executable, '-c', MEMORY, *[path] * 4, '-o', out]
    grown = subprocess.check_output(command, env=child_env(), timeout=300).split()[-1]
    assert int(grown) < 2 * out.stat().st_size  # 1.3 times on torch 2.13, and 1.7 on 2.1


@MODELS.register_module(force=True)
class LanguageModel(BaseModel):
    def __init__(self, llm):
        super().__init__()
        self.llm = llm()

    def forward(self, tokens, mode='loss'):
        loss = self.llm(input_ids=tokens, labels=tokens).loss
        return dict(loss=loss) if mode == 'loss' else [dict(error=loss.item())]


@DATASETS.register_module(force=True)
class Counting(torch.utils.data.Dataset):
    """Runs of consecutive tokens."""

    metainfo = {}

    def __init__(self, starts):
        self.tokens = torch.tensor(starts)[:, None] + torch.arange(8)

    def __len__(self):
        return len(self.tokens)

    def __getitem__(self, index):
        return dict(tokens=self.tokens[index])


def test_a_fine_tuned_pretrained_model_has_the_same_loss_through_from_pretrained(tmp_path):
    """distilgpt2 ties its head to its embedding. Only its last block trains, to save time."""
    kind = pytest.importorskip('transformers').AutoModelForCausalLM
    try:
        llm = kind.from_pretrained('distilbert/distilgpt2')
    except OSError as error:
        pytest.skip(f'distilgpt2 cannot be had: {error}')
    held_out = Counting([1002, 1006]).tokens

    def loss_of(model):
        return model.eval()(input_ids=held_out, labels=held_out).loss.item()

    before = loss_of(llm)
    llm.requires_grad_(False).transformer.h[-1].requires_grad_(True)
    runner = train(
        tmp_path,
        model=dict(type='LanguageModel', llm=lambda: llm),
        train_dataloader=loader(2) | dict(dataset=dict(type='Counting', starts=[1000, 1004] * 3)),
        train_cfg=dict(by_epoch=True, max_epochs=1),
        optim_wrapper=optim('Grouped', dict(type='AdamW', lr=1e-3)),
        custom_hooks=[dict(type='SafeResumeHook'), dict(type='FastEMAHook', momentum=0.5)],
        **VALIDATION
        | dict(val_dataloader=loader(2) | dict(dataset=dict(type='Counting', starts=[1002, 1006]))),
    )
    losses = dict(ema=runner.message_hub.get_scalar('val/toy/loss').current(), live=loss_of(llm))
    assert losses['live'] < losses['ema'] < before
    llm.config.save_pretrained(folder := tmp_path / 'model')
    for choice, loss in losses.items():
        flags = '--prefix', 'llm', '--weights', choice
        export(tmp_path / 'epoch_1.pth', *flags, folder / 'model.safetensors')
        loaded, info = kind.from_pretrained(folder, output_loading_info=True)
        assert not any(info.values())
        assert loaded.lm_head.weight is loaded.transformer.wte.weight
        assert loss_of(loaded) == pytest.approx(loss, rel=1e-6)
