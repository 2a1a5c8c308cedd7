"""Runs `mmoptim check-resume` on configs that mmdet, mmseg and mmpretrain ship.

Needs the environment of scripts/test_classic.sh. The data are made up, sizes are shrunk through
--cfg-options, and nothing is downloaded. Run `python benchmarks/check_resume.py [NAME ...]`; the
exit status is 1 if any answer is not the expected one.
"""

import argparse
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

TOOL = Path(__file__).resolve().parents[1] / 'tools/check_resume.py'
NO_DOWNLOADS = """
import sys

def refuse(event, arguments):
    if event == 'urllib.Request':
        raise RuntimeError(f'This trial must not download {arguments[0]}.')

sys.addaudithook(refuse)
"""
DECLARED_RESIZE = """
import torch
from mmdet.models import BatchSyncRandomResize
from mmdet.registry import MODELS

@MODELS.register_module()
class DeclaredResize(BatchSyncRandomResize):
    def get_extra_state(self):
        return torch.tensor(self._input_size or (0, 0))

    def set_extra_state(self, state):
        self._input_size = tuple(state.tolist()) if state.any() else None
"""
DATA = 'train_dataloader.dataset'
SMALL = [
    'train_dataloader.batch_size=2',
    'train_dataloader.num_workers=2',
    *(f'val_{part}=None' for part in ('dataloader', 'cfg', 'evaluator')),
]


class Trial(NamedTuple):
    config: str
    expected: str
    options: list[str]
    imports: tuple[str, ...] = ()


TRIALS = dict(
    dino=Trial(
        'mmdet/dino/dino-4scale_r50_8xb2-12e_coco.py',
        'The resume is exact',
        [
            'model.backbone.init_cfg=None',
            'model.backbone.depth=18',
            'model.neck.in_channels=[128,256,512]',
            'model.encoder.num_layers=1',
            'model.decoder.num_layers=2',
            'model.num_queries=30',
            'model.dn_cfg.group_cfg.num_dn_queries=8',
            f'{DATA}.pipeline.3.transforms.0.0.scales=[(64,128),(96,128)]',
            f'{DATA}.pipeline.3.transforms.1.2.scales=[(64,128),(96,128)]',
        ],
    ),
    segformer=Trial(
        'mmseg/segformer/segformer_mit-b0_8xb2-160k_ade20k-512x512.py',
        'The resume is exact',
        [
            'model.backbone.init_cfg=None',
            'model.data_preprocessor.size=(64,64)',
            f'{DATA}.pipeline.2.scale=(128,64)',
            f'{DATA}.pipeline.3.crop_size=(64,64)',
        ],
    ),
    deit=Trial(
        'mmpretrain/deit/deit-tiny_4xb256_in1k.py',
        'The resume is exact',
        [
            'model.backbone.img_size=32',
            f'{DATA}.split=',
            f'{DATA}.data_prefix=train',
            f'{DATA}.ann_file=train.txt',
            f'{DATA}.pipeline.1.scale=32',
        ],
    ),
    yolox=Trial(  # BatchSyncRandomResize keeps the present size to itself
        'mmdet/yolox/yolox_tiny_8xb8-300e_coco.py',
        'The resume is NOT exact. forward.inputs differs in iteration 14',
        [
            'model.data_preprocessor.batch_augments.0.random_size_range=(64,192)',
            f'{DATA}.pipeline.0.img_scale=(128,128)',
            f'{DATA}.pipeline.1.border=(-64,-64)',
            f'{DATA}.pipeline.4.scale=(128,128)',
        ],
    ),
    rtmdet=Trial(  # CachedMosaic keeps its cache to itself
        'mmdet/rtmdet/rtmdet_tiny_8xb32-300e_coco.py',
        'The resume is NOT exact. batch.inputs.0 differs in iteration 14',
        [
            'model.backbone.init_cfg=None',
            f'{DATA}.pipeline.2.img_scale=(64,64)',
            f'{DATA}.pipeline.3.scale=(128,128)',
            f'{DATA}.pipeline.4.crop_size=(64,64)',
            f'{DATA}.pipeline.7.size=(64,64)',
            f'{DATA}.pipeline.8.img_scale=(64,64)',
        ],
    ),
)
TRIALS['yolox_declared'] = Trial(  # the command's advice has been followed
    TRIALS['yolox'].config,
    'The resume is exact',
    [
        *TRIALS['yolox'].options,
        'model.data_preprocessor.batch_augments.0.type=DeclaredResize',
    ],
    imports=('declared_resize',),
)


def write_data(root: Path) -> None:
    """Write 40 images of noise, laid out as COCO, ADE20K and ImageNet."""

    def write_image(path: str, pixels: np.ndarray) -> None:
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        cv2.imwrite(str(root / path), pixels)

    generator = np.random.default_rng(0)
    images, boxes = [], []
    for index in range(40):
        pixels = generator.integers(0, 256, (96, 128, 3), dtype=np.uint8)
        for folder in ('coco/train2017', 'ade/ADEChallengeData2016/images/training'):
            write_image(f'{folder}/{index}.jpg', pixels)
        write_image(f'imagenet/train/{index}.jpg', pixels)
        mask = pixels[..., 0] % 5 + 1
        write_image(f'ade/ADEChallengeData2016/annotations/training/{index}.png', mask)
        images.append(dict(id=index, file_name=f'{index}.jpg', height=96, width=128))
        box = [*generator.integers(0, 30, 2).tolist(), 80, 60]
        boxes.append(dict(id=index, image_id=index, category_id=1, bbox=box, area=4800, iscrowd=0))
    coco = dict(images=images, annotations=boxes, categories=[dict(id=1, name='person')])
    (root / 'coco/annotations').mkdir()
    (root / 'coco/annotations/instances_train2017.json').write_text(json.dumps(coco))
    (root / 'imagenet/train.txt').write_text(''.join(f'{i}.jpg {i % 5}\n' for i in range(40)))


def run(name: str, folder: str) -> bool:
    trial = TRIALS[name]
    package, _, path = trial.config.partition('/')
    spec = importlib.util.find_spec(package)
    assert spec and spec.origin, f'{package} is not installed.'
    base = str(Path(spec.origin).parent / '.mim/configs' / path)
    imports = ['no_downloads', *trial.imports]  # MMEngine imports none that --cfg-options names
    config = Path(folder, f'{name}_config.py')
    config.write_text(f'_base_ = {base!r}\ncustom_imports = dict(imports={imports})\n')
    command = [sys.executable, str(TOOL), str(config), '--cfg-options', *SMALL, *trial.options]
    start = time.monotonic()
    env = os.environ | dict(CUDA_VISIBLE_DEVICES='')
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    is_expected = done.stdout.startswith(trial.expected)
    label = 'as expected' if is_expected else 'NOT AS EXPECTED'
    print(f'{name}: {label}, status {done.returncode}, {time.monotonic() - start:.0f} s')
    print(done.stdout if is_expected else done.stderr + done.stdout, flush=True)
    return is_expected


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('names', nargs='*', metavar='NAME', help=', '.join(TRIALS))
    names = parser.parse_args().names or list(TRIALS)
    if unknown := set(names) - set(TRIALS):
        parser.error(f'There is no trial named {", ".join(sorted(unknown))}.')
    with tempfile.TemporaryDirectory() as folder:
        write_data(Path(folder, 'data'))
        Path(folder, 'no_downloads.py').write_text(NO_DOWNLOADS)
        Path(folder, 'declared_resize.py').write_text(DECLARED_RESIZE)
        results = [run(name, folder) for name in names]
    return 0 if all(results) else 1


if __name__ == '__main__':
    sys.exit(main())
