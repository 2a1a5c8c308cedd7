"""The package as a plugin under another project's script, and the set-up scripts' refusals."""

import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from mmoptim_ext import load_checkpoint

ROOT = Path(__file__).parents[1]

MMPRETRAIN_CONFIG = """
_base_ = 'mmpretrain::_base_/default_runtime.py'
custom_imports = dict(imports=['mmoptim_ext'])
arch = dict(embed_dims=8, num_layers=2, num_heads=2, feedforward_channels=8)
model = dict(
    type='ImageClassifier',
    backbone=dict(type='VisionTransformer', arch=arch, img_size=8, patch_size=4),
    head=dict(type='VisionTransformerClsHead', num_classes=2, in_channels=8))
pipeline = [dict(type='LoadImageFromFile'), dict(type='PackInputs')]
train_dataloader = dict(
    batch_size=2,
    persistent_workers=False,
    sampler=dict(type='DefaultSampler'),
    dataset=dict(type='CustomDataset', data_prefix='images', pipeline=pipeline))
train_cfg = dict(by_epoch=True, max_epochs=2)
optim_wrapper = dict(
    constructor='LayerDecayOptimWrapperConstructor',
    optimizer=dict(type='FastLamb', lr=0.08, weight_decay=0.05),
    paramwise_cfg=dict(layer_decay_rate=0.5))
param_scheduler = dict(type='WarmupAnnealingLR', curve='linear', end_ratio=0.5, by_epoch=False)
"""


@pytest.mark.skipif(not importlib.util.find_spec('mmpretrain'), reason='needs the classic stack')
def test_mmpretrains_own_script_needs_only_custom_imports(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (4, 8, 8, 3), dtype=np.uint8)
    for index, image in enumerate(pixels):
        folder = tmp_path / 'images' / str(index % 2)
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / f'{index}.png')
    (tmp_path / 'config.py').write_text(MMPRETRAIN_CONFIG)
    script = Path(importlib.util.find_spec('mmpretrain').origin).parent / '.mim/tools/train.py'
    subprocess.run(
        [sys.executable, script, 'config.py', '--work-dir', 'run'],
        cwd=tmp_path,
        env=os.environ | {'PYTHONPATH': str(ROOT)},
        check=True,
        timeout=300,
    )
    groups = load_checkpoint(str(tmp_path / 'run/epoch_2.pth'))['optimizer']['param_groups']
    final = {name: group['lr'] for group in groups for name in group['param_names']}
    assert final['head.layers.head.weight'] == pytest.approx(0.04)
    assert final['backbone.layers.1.attn.qkv.weight'] == pytest.approx(0.02)
    assert final['backbone.pos_embed'] == pytest.approx(0.005)


@pytest.mark.skipif(os.name != 'posix', reason='the scripts need bash')
def test_the_classic_script_says_when_micromamba_is_missing(tmp_path):
    shutil.copytree(ROOT / 'scripts', tmp_path / 'scripts')
    shutil.copy(ROOT / 'constraints-classic.txt', tmp_path)
    (tmp_path / 'bin').mkdir()
    for tool in ('bash', 'cat', 'cksum', 'dirname'):
        (tmp_path / 'bin' / tool).symlink_to(shutil.which(tool))
    result = subprocess.run(
        [tmp_path / 'scripts/test_classic.sh'],
        env={'PATH': str(tmp_path / 'bin')},
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert result.returncode == 1
    assert result.stderr.startswith('error: The classic stack needs micromamba')
