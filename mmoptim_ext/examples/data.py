"""Data sets, one augmentation and one metric. A sample is `dict(img=..., label=...)`."""

import gzip
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from mmcv.transforms import BaseTransform
from mmengine.dataset import Compose
from mmengine.evaluator import BaseMetric
from mmengine.registry import DATASETS, METRICS, TRANSFORMS
from torch.utils.data import Dataset

from ..checks import ConfigError, count, refuse_unknown

_SPLITS = ('train', 'test')


class _GreyImages(Dataset):
    """Images in memory, with values in [0, 1], behind a pipeline of mmcv transforms."""

    metainfo: dict = {}  # MMEngine warns about a data set that has none

    def __init__(self, images: np.ndarray, labels: np.ndarray, pipeline: Sequence) -> None:
        self.images = images.astype(np.float32)
        self.labels = labels.astype(np.int64)
        self.pipeline = Compose(pipeline)

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> dict[str, Any]:
        image = self.pipeline({'img': self.images[index]})['img']
        return {'img': torch.from_numpy(image.copy())[None], 'label': self.labels[index]}


@DATASETS.register_module()
class ExampleDigits(_GreyImages):
    """The 1,797 digits of 8 x 8 pixels that scikit-learn bundles. Every fifth is held out."""

    def __init__(self, split: str = 'train', pipeline: Sequence = ()) -> None:
        from sklearn.datasets import load_digits

        refuse_unknown('split', [split], _SPLITS)
        digits = load_digits()
        held_out = np.arange(len(digits.target)) % 5 == 0
        keep = held_out if split == 'test' else ~held_out
        super().__init__(digits.images[keep] / 16, digits.target[keep], pipeline)


def _read_idx(folder: str, name: str, ndim: int) -> np.ndarray:
    """Read an array of bytes in MNIST's IDX format, gzipped or not."""
    paths = [Path(folder, name + suffix).expanduser() for suffix in ('.gz', '')]
    path = next(filter(Path.is_file, paths), None)
    if path is None:
        raise ConfigError(
            f"{paths[0]} does not exist. Install Debian's dataset-fashion-mnist, or set the data "
            "set's data_root to a folder with the four standard files."
        )
    try:
        raw = gzip.decompress(path.read_bytes()) if path.suffix == '.gz' else path.read_bytes()
        shape = np.frombuffer(raw, '>u4', count=ndim, offset=4)
        return np.frombuffer(raw, np.uint8, offset=4 + 4 * ndim).reshape(shape)
    except (OSError, EOFError, ValueError, zlib.error) as error:
        raise ConfigError(f'{path} is not a whole IDX file: {error}') from None


@DATASETS.register_module()
class ExampleFashionMNIST(_GreyImages):
    """The first `size` images of a split of Fashion-MNIST (Xiao, Rasul and Vollgraf, 2017)."""

    def __init__(
        self, data_root: str, split: str = 'train', size: int | None = None, pipeline: Sequence = ()
    ) -> None:
        refuse_unknown('split', [split], _SPLITS)
        size = None if size is None else count('size', size, at_least=1)
        stem = 'train' if split == 'train' else 't10k'
        images = _read_idx(data_root, f'{stem}-images-idx3-ubyte', ndim=3)
        labels = _read_idx(data_root, f'{stem}-labels-idx1-ubyte', ndim=1)
        super().__init__(images[:size] / np.float32(255), labels[:size], pipeline)


@TRANSFORMS.register_module()
class ExampleJitter(BaseTransform):
    """A random turn, zoom and shift. mmcv's own crops move by whole pixels: too much at 8 x 8."""

    def __init__(self, degrees: float = 10, zoom: float = 0.1, pixels: float = 0.6) -> None:
        self.limits = np.array([degrees, zoom, pixels, pixels])

    def transform(self, results: dict) -> dict:
        height, width = results['img'].shape
        angle, zoom, *shift = np.random.uniform(-self.limits, self.limits)
        matrix = cv2.getRotationMatrix2D(((width - 1) / 2, (height - 1) / 2), angle, 1 + zoom)
        matrix[:, 2] += shift
        results['img'] = cv2.warpAffine(results['img'], matrix, (width, height))
        return results


def per_sample(**columns: torch.Tensor) -> list[dict[str, float]]:
    """Turn a batch of scores into what `ExampleAverages` takes."""
    return [dict(zip(columns, row)) for row in zip(*(c.tolist() for c in columns.values()))]


@METRICS.register_module()
class ExampleAverages(BaseMetric):
    """Averages each score that the model gives a sample."""

    default_prefix = 'held_out'

    def process(self, data_batch: Any, data_samples: Sequence[dict]) -> None:
        self.results.extend(data_samples)

    def compute_metrics(self, results: list) -> dict:
        return {key: sum(row[key] for row in results) / len(results) for key in results[0]}
