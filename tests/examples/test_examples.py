"""Every shipped config trains, and the example code does what the configs rely on."""

import gzip
import json
import re
import runpy
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from mmengine.config import Config
from processes import ROOT, run_ranks

from mmoptim_ext import ConfigError, load_checkpoint
from mmoptim_ext.cli import main

pytest.importorskip('sklearn')
mmcv = pytest.importorskip('mmcv')
examples = pytest.importorskip('mmoptim_ext.examples')

CONFIGS = {
    path.stem: path
    for path in sorted(ROOT.glob('configs/*/*.py'))
    if path.parent.name not in ('_base_', 'sharded')  # tests/backends trains the sharded ones
}
STARTS_FROM = {
    'vit_finetune_digits': 'vit_pretrain_digits',
    'dcn_digits_linear_probe': 'dcn_digits',
}
# MMEngine gives these for any config.
UNAVOIDABLE = ('"FileClient" will be deprecated', '"HardDiskBackend" is the alias')


def short_run(name, work_dir, *options):
    """Return the arguments for five iterations, one evaluation and a checkpoint."""
    if name == 'mar_digits_harmon':
        options += ('train_cfg.max_iters=5', 'train_cfg.val_interval=5')
    else:
        options += ('train_cfg.max_epochs=1', 'train_dataloader.num_batch_per_epoch=5')
        options += ('val_dataloader.num_batch_per_epoch=1',)
    if name.startswith('vit_'):
        options += ('default_hooks.param_scheduler.warmup_epochs=0.4',)
    return [str(CONFIGS[name]), '--work-dir', str(work_dir), '--cfg-options', *options]


def checkpoint(work_dir):
    return (work_dir / 'last_checkpoint').read_text()


def log_in(work_dir):
    return sorted(work_dir.glob('*/*.log'))[-1].read_text()


def held_out_loss(work_dir):
    return float(re.findall(r'held_out/loss: (\S+)', log_in(work_dir))[-1])


def write_idx(path, array):
    data = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, '>u4').tobytes() + array.tobytes()
    path.write_bytes(gzip.compress(data) if path.suffix == '.gz' else data)


@pytest.fixture(scope='module')
def fashion(tmp_path_factory):
    """Forty images in Fashion-MNIST's format. Image i has the value 5 i and the label i % 10."""
    folder = tmp_path_factory.mktemp('fashion')
    index = np.arange(40, dtype=np.uint8)
    for stem, suffix in ('train', '.gz'), ('t10k', ''):
        images = np.tile(5 * index[:, None, None], (1, 28, 28))
        write_idx(folder / f'{stem}-images-idx3-ubyte{suffix}', images)
        write_idx(folder / f'{stem}-labels-idx1-ubyte{suffix}', index % 10)
    return folder


@pytest.fixture(scope='module')
def tiny_dinov2(tmp_path_factory, fashion):
    """Options that swap the pretrained model and its data for small local ones."""
    transformers = pytest.importorskip('transformers')
    folder = tmp_path_factory.mktemp('dinov2')
    config = transformers.Dinov2Config(
        hidden_size=16, num_hidden_layers=2, num_attention_heads=2, image_size=56
    )
    transformers.Dinov2Model(config).save_pretrained(folder)
    return (f'model.backbone.name={folder}', *small_fashion(fashion))


def small_fashion(fashion):
    return (
        f'train_dataloader.dataset.data_root={fashion}',
        f'val_dataloader.dataset.data_root={fashion}',
        'train_dataloader.batch_size=8',
        'val_dataloader.batch_size=8',
    )


@pytest.fixture(scope='module')
def trained(tmp_path_factory, request):
    """Trains a config once for the whole module, and returns its work dir."""
    done = {}

    def train(name):
        if name not in done:
            options = request.getfixturevalue('tiny_dinov2') if 'dinov2' in name else ()
            if name == 'fashion_mnist_vit':
                options = small_fashion(request.getfixturevalue('fashion'))
            if name in STARTS_FROM:
                options = (f'model.pretrained={checkpoint(train(STARTS_FROM[name]))}',)
            work_dir = tmp_path_factory.mktemp(name)
            assert main(['train', *short_run(name, work_dir, *options)]) == 0
            done[name] = work_dir
        return done[name]

    return train


@pytest.mark.parametrize('name', CONFIGS)
def test_config_trains_without_warnings(name, trained):
    work_dir = trained(name)
    assert 0 < held_out_loss(work_dir) < 10
    assert load_checkpoint(checkpoint(work_dir))['meta']['iter'] == 5
    warnings = re.findall(' - WARNING - (.*)', log_in(work_dir))
    assert [text for text in warnings if not text.startswith(UNAVOIDABLE)] == []


@pytest.mark.parametrize(('name', 'source'), STARTS_FROM.items())
def test_pretrained_path_is_where_the_sibling_config_saves(name, source):
    epochs = Config.fromfile(CONFIGS[source]).train_cfg.max_epochs
    assert (
        Config.fromfile(CONFIGS[name]).model.pretrained == f'work_dirs/{source}/epoch_{epochs}.pth'
    )


def test_linear_probe_keeps_the_pretrained_backbone_bit_for_bit(trained):
    before, after = (
        load_checkpoint(checkpoint(trained(name)))['state_dict']
        for name in ('dcn_digits', 'dcn_digits_linear_probe')
    )
    changed = [name for name in before if not torch.equal(before[name], after[name])]
    assert changed == ['head.weight', 'head.bias']


def test_missing_pretrained_checkpoint_says_what_to_train(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(['train', str(CONFIGS['vit_finetune_digits'])]) == 2
    assert 'vit_pretrain_digits/epoch_40.pth does not exist. First train' in capsys.readouterr().err


def test_pretrained_checkpoint_of_another_backbone_is_refused(trained):
    other = checkpoint(trained('dcn_digits'))
    model = examples.ExampleClassifier(dict(type='ExampleViT'), pretrained=other)
    with pytest.raises(ConfigError, match='holds a different backbone'):
        model.init_weights()


def test_testing_a_mar_checkpoint_repeats_its_loss_and_its_picture(trained, tmp_path):
    source = trained('mar_digits')
    arguments = [str(CONFIGS['mar_digits']), checkpoint(source), '--work-dir', str(tmp_path)]
    assert main(['test', *arguments, '--cfg-options', 'test_dataloader.num_batch_per_epoch=1']) == 0
    assert held_out_loss(tmp_path) == held_out_loss(source)
    first, second = (mmcv.imread(path / 'samples.png', 'grayscale') for path in (source, tmp_path))
    assert first.shape == (300, 600)
    assert np.array_equal(first, second)


def test_clip_example_learns_and_logs_its_latest_held_out_loss(tmp_path):
    config, run, again = str(CONFIGS['clip_digits']), tmp_path / 'run', tmp_path / 'again'
    options = ['--cfg-options', 'train_cfg.max_epochs=2', 'train_cfg.val_interval=1']
    assert main(['train', config, '--work-dir', str(run), *options]) == 0
    assert float(re.findall(r'held_out/accuracy: (\S+)', log_in(run))[-1]) > 70
    assert main(['test', config, checkpoint(run), '--work-dir', str(again)]) == 0
    assert held_out_loss(run) == held_out_loss(again)


def test_each_digit_model_trains_on_two_ranks(trained, tmp_path):
    names = ['dcn_digits_zero', 'clip_digits_lamb', 'mar_digits', 'mar_digits_harmon']
    names += ['vit_pretrain_digits', *STARTS_FROM]
    runs = []
    for name in names:
        # MMEngine gathers scores through a folder in the working directory, unless told otherwise.
        options = [f'val_evaluator.collect_dir={tmp_path / name / "scores"}']
        if name in STARTS_FROM:
            options += [f'model.pretrained={checkpoint(trained(STARTS_FROM[name]))}']
        runs.append(['train', '--launcher', 'pytorch', *short_run(name, tmp_path / name, *options)])
    script = (
        'import torch.distributed as dist; from mmoptim_ext.cli import main;'
        f'dist.init_process_group("gloo"); assert not any(map(main, {runs!r})); dist.barrier()'
    )
    statuses, output = run_ranks(2, '-c', script)
    assert statuses == [0, 0], output[-3000:]
    assert all(0 < held_out_loss(tmp_path / name) < 10 for name in names)
    sharded = load_checkpoint(checkpoint(tmp_path / 'dcn_digits_zero'))
    assert len(sharded['optimizer']['state']) == len(sharded['state_dict'])


def test_sweep_reports_each_setting_and_repeats_no_run(tiny_dinov2, tmp_path, monkeypatch, capsys):
    sweep = runpy.run_path(str(ROOT / 'benchmarks/finetune_sweep.py'))['main']
    arguments = ['--work-dir', str(tmp_path), '--lrs', '1e-4', '--seeds', '0']
    monkeypatch.setattr(sys, 'argv', ['sweep', *arguments, '--cfg-options', *tiny_dinov2])
    sweep()
    for rate, accuracy in ('1', 12.5), ('0.75', 67.5):
        path = tmp_path / f'rate{rate}_lr0.0001_seed0/result.json'
        path.write_text(json.dumps(json.loads(path.read_text()) | dict(accuracy=accuracy)))
    capsys.readouterr()
    sweep()
    assert '| 1e-04 | 12.5 (12.5) | 67.5 (67.5) |' in capsys.readouterr().out
    assert (tmp_path / 'finetune_sweep.png').stat().st_size > 0


def test_held_out_digits_are_not_trained_on():
    train, test = (
        {image.tobytes() for image in examples.ExampleDigits(split).images}
        for split in ('train', 'test')
    )
    assert (len(train), len(test), len(train & test)) == (1437, 360, 0)


@pytest.mark.parametrize('split', ['train', 'test'])
def test_fashion_mnist_is_read_gzipped_or_plain(fashion, split):
    data = examples.ExampleFashionMNIST(fashion, split, size=18)
    assert (len(data), data[17]['label']) == (18, 7)
    torch.testing.assert_close(data[17]['img'], torch.full((1, 28, 28), 1 / 3))


def test_missing_or_cut_fashion_mnist_is_named(fashion, tmp_path):
    with pytest.raises(ConfigError, match='dataset-fashion-mnist'):
        examples.ExampleFashionMNIST(tmp_path)
    name = 'train-images-idx3-ubyte.gz'
    (tmp_path / name).write_bytes((fashion / name).read_bytes()[:50])
    with pytest.raises(ConfigError, match=f'{name} is not a whole IDX file'):
        examples.ExampleFashionMNIST(tmp_path)


def test_deformable_mixer_with_a_whole_offset_is_a_shifted_box_filter():
    mixer = examples.dcn.DeformableMixer(8).requires_grad_(False)
    mixer.mask.weight.zero_()
    mixer.mask.bias.zero_()
    mixer.offset.bias[0::2] = 1  # one pixel to the right
    x = torch.randn(2, 4, 4, 8, generator=torch.Generator().manual_seed(0))
    padded = F.pad(mixer.input_proj(x).permute(0, 3, 1, 2), (0, 2, 1, 1))
    expected = mixer.output_proj(F.avg_pool2d(padded, 3, stride=1).permute(0, 2, 3, 1))
    torch.testing.assert_close(mixer(x), expected)
