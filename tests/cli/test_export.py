"""`mmoptim export`."""

import errno
from pathlib import Path
from unittest import mock

import pytest
import torch
from mmengine.model import BaseModel
from mmengine.registry import DATASETS, MODELS, OPTIMIZERS
from safetensors.torch import load_file
from torch import nn
from toy_runs import (
    VALIDATION,
    NormNet,
    assert_same_weights,
    by_iteration,
    loader,
    optim,
    train,
    weights,
)

from mmoptim_ext.checkpoints import unpickling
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
    torch.save(dict(state_dict=tensors, meta=dict(iter=1)), path)
    return path


@pytest.fixture(scope='module')
def plain_run(tmp_path_factory):
    """Stock MMEngine alone has written these checkpoints."""
    folder = tmp_path_factory.mktemp('run')
    wrapper = dict(optimizer=dict(type='AdamW', lr=0.01))
    train(folder, model=dict(type='NormNet'), optim_wrapper=wrapper, custom_hooks=[])
    return folder


@pytest.mark.parametrize('name', ['model.safetensors', 'model.pth'])
def test_the_mean_of_stock_checkpoints(plain_run, tmp_path, name):
    paths = [plain_run / f'epoch_{epoch}.pth' for epoch in (2, 3, 4)]
    mean = export(*paths, tmp_path / 'new folder' / name)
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
    half = {key: value.detach().bfloat16() for key, value in model.norm.named_parameters()}
    assert_equal(norm, model.norm.state_dict() | half)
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
    assert 'not tensors: _extra_state.' in capsys.readouterr().out
    kept = export(path, path, tmp_path / 'a.pth')
    assert kept.pop('_extra_state') == dict(calls=3)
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
        ({'head.w': torch.full((2,), torch.nan)}, [], 'head.w is not finite in'),
        ({'head.w': torch.full((2,), torch.inf)}, [], 'head.w is not finite in'),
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
    assert 'is not a checkpoint file' in refusal(capsys, tmp_path / 'no.pth', tmp_path / 'a.pth')
    assert 'There is no checkpoint in' in refusal(capsys, tmp_path, tmp_path / 'a.pth')
    assert (path.read_bytes(), other.read_bytes()) == before
    torch.save(torch.load(path), other, _use_new_zipfile_serialization=False)
    assert 'is a checkpoint of a run' in refusal(capsys, path, other)
    for out in (other, tmp_path / 'notes.safetensors'):
        out.write_text('notes')
        assert 'is not replaced' in refusal(capsys, path, out)
        assert out.read_text() == 'notes'


def test_files_go_through_the_restricted_loader(tmp_path, capsys):
    path, out = tmp_path / 'in.pth', tmp_path / 'a.pth'
    torch.save(dict(state_dict=dict(w=torch.ones(2)), meta=dict(data=Path('x'))), path)
    assert '--trust-checkpoint' in refusal(capsys, path, out)
    assert_equal(export(path, '--trust-checkpoint', out), dict(w=torch.ones(2)))
    path.write_bytes(path.read_bytes()[:-40])
    assert 'cut short' in refusal(capsys, path, out)


def test_each_file_is_opened_once(tmp_path):
    path = saved(tmp_path / 'in.pth', **{f'w{i}': torch.ones(2) for i in range(40)})
    with mock.patch.object(unpickling, 'torch_load', wraps=torch.load) as load:
        export(path, path, path, tmp_path / 'a.pth')
    assert load.call_count == 3


def test_a_file_that_cannot_be_mapped(tmp_path, capsys):
    path, small = saved(tmp_path / 'large.pth', w=torch.ones(2)), tmp_path / 'small.safetensors'
    export(path, small)
    error = RuntimeError('unable to mmap 99 bytes from file: Cannot allocate memory (12)')
    with mock.patch.object(torch.UntypedStorage, 'from_file', side_effect=error):
        assert 'cannot be mapped into memory' in refusal(capsys, path, tmp_path / 'a.pth')
        assert 'is not replaced' in refusal(capsys, small, path)
        assert main(['inspect', str(path)]) == 0
        assert 'cannot be mapped into memory' in capsys.readouterr().out


@pytest.mark.parametrize('name', ['a.pth', 'a.safetensors'])
def test_a_full_disk_is_named(tmp_path, capsys, name):
    path = saved(tmp_path / 'in.pth', w=torch.ones(2))
    with mock.patch('os.fsync', side_effect=OSError(errno.ENOSPC, 'full')):
        assert 'No space is left for' in refusal(capsys, path, tmp_path / name)
    assert list(tmp_path.iterdir()) == [path]


def test_another_trainers_layout_is_not_guessed(tmp_path, capsys):
    path, out = tmp_path / 'in.pth', tmp_path / 'a.pth'
    live, averaged = dict(w=torch.ones(2)), dict(w=torch.zeros(2))
    torch.save(dict(state_dict=live, ema_state_dict=averaged, optimizer=[{}]), path)
    for choice in ('ema', 'live'):
        assert "is not EMAHook's" in refusal(capsys, path, '--weights', choice, out)
    assert_equal(export(path, out), live)
    torch.save(dict(model=live, model_ema=averaged, step=torch.tensor(3)), path)
    assert 'has tensors under model, model_ema' in refusal(capsys, path, out)


@MODELS.register_module(force=True)
class VersionedNet(NormNet):
    """Its head has changed sign since version 1. It has a mask, a table, and a compiled part."""

    class Head(nn.Linear):
        _version = 2

        def _load_from_state_dict(self, weights, prefix, metadata, *args):
            if metadata.get('version', 1) < 2:
                weights[f'{prefix}weight'] = -weights[f'{prefix}weight']
            super()._load_from_state_dict(weights, prefix, metadata, *args)

    def __init__(self, compiled=False):
        super().__init__()
        self.register_buffer('mask', torch.tensor([0, -torch.inf]))
        self.register_buffer('frequencies', torch.tensor([1 / 3]))
        self.head = self.Head(6, 1)
        if compiled:
            self.head = torch.compile(self.head, backend='eager')

    def init_weights(self):
        """MMEngine's own fails on a compiled part."""


def test_an_export_loads_as_its_source_does(tmp_path, capsys):
    model = dict(type='VersionedNet', compiled=True)
    source = train(tmp_path, model=model, **by_iteration(2)).model
    path, plain = tmp_path / 'iter_2.pth', VersionedNet()
    plain.load_state_dict(export(path, tmp_path / 'a.pth'))
    assert plain.head.weight.equal(source.head.weight)
    head = VersionedNet.Head(6, 1)
    head.load_state_dict(export(path, '--prefix', 'head', tmp_path / 'a.pth'))
    assert head.weight.equal(source.head.weight)

    half = export(path, '--dtype', 'bfloat16', tmp_path / 'a.safetensors')
    assert 'will not see the `_version` of head.' in capsys.readouterr().out
    assert half['frequencies'].equal(source.frequencies)
    plain.load_state_dict(export(tmp_path / 'a.safetensors', tmp_path / 'a.pth'))
    assert plain.head.weight.equal(source.head.weight.bfloat16().float())


def test_trained_only_leaves_out_what_never_trained(plain_run, tmp_path, capsys):
    """The stem is frozen only from the resume on."""
    first, later = (
        dict(model=dict(type='NormNet'), optim_wrapper=optim(rules=[dict(match=m, freeze=True)]))
        for m in (['blocks', 'norm'], ['blocks', 'norm', 'embed'])
    )
    train(tmp_path / 'first', **first, **by_iteration(2))
    runner = train(tmp_path / 'later', tmp_path / 'first/iter_2.pth', **later, **by_iteration(4))
    part = export(tmp_path / 'later', '--trained-only', tmp_path / 'a.pth')
    assert {key.partition('.')[0] for key in part} == {'embed', 'norm', 'head'}
    assert 'norm.weight' not in part
    (model := NormNet()).load_state_dict(part, strict=False)
    assert_same_weights(model, runner)
    stock = plain_run / 'epoch_1.pth'
    assert 'does not say which' in refusal(capsys, stock, '--trained-only', tmp_path / 'a.pth')


@MODELS.register_module(force=True)
class TeacherNet(NormNet):
    """Two blocks are frozen, and one of them follows the third."""

    def __init__(self):
        super().__init__()
        self.blocks[:2].requires_grad_(False)

    def train_step(self, data, optim_wrapper):
        self.blocks[1].weight.data.lerp_(self.blocks[2].weight.data, 0.01)
        return super().train_step(data, optim_wrapper)


def test_trained_only_keeps_a_momentum_teacher(tmp_path):
    train(tmp_path, model=dict(type='TeacherNet'), **by_iteration(2))
    part = export(tmp_path, '--trained-only', tmp_path / 'a.pth')
    assert 'blocks.1.weight' in part and 'blocks.0.weight' not in part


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


def test_a_peft_run_becomes_an_adapter(tmp_path):
    peft, transformers = pytest.importorskip('peft'), pytest.importorskip('transformers')

    def build():
        torch.manual_seed(0)
        config = transformers.GPT2Config(n_layer=1, n_embd=32, n_head=2, vocab_size=2000)
        lora = peft.LoraConfig(r=2, target_modules=['c_attn'], fan_in_fan_out=True)
        return peft.get_peft_model(transformers.GPT2LMHeadModel(config), lora)

    data = loader(2) | dict(dataset=dict(type='Counting', starts=[10, 14] * 3))
    same = dict(train_cfg=dict(by_epoch=True, max_epochs=1), optim_wrapper=optim('Grouped'))
    runner = train(
        tmp_path, model=dict(type='LanguageModel', llm=build), train_dataloader=data, **same
    )
    adapter = export(tmp_path, '--trained-only', '--prefix', 'llm', tmp_path / 'a.safetensors')
    assert [key.split('.')[-3] for key in sorted(adapter)] == ['lora_A', 'lora_B']
    (loaded := build()).load_state_dict(adapter, strict=False)
    tokens = Counting([12]).tokens
    assert loaded.eval()(tokens).logits.equal(runner.model.llm.eval()(tokens).logits)
    assert not loaded(tokens).logits.equal(build().eval()(tokens).logits)
