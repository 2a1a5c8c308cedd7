"""Small projects in the style of xtuner and Harmon. Their real code is used if it is there."""

import importlib.util
import runpy
from collections import OrderedDict

import torch
from toy_runs import ToyData, ToyNet

if importlib.util.find_spec('xtuner'):
    from xtuner.dataset.samplers import LengthGroupedSampler
    from xtuner.engine.runner import TrainLoop
    from xtuner.model import SupervisedFinetune
    from xtuner.tools.train import main as train_as_xtuner
else:
    from stand_ins import LengthGroupedSampler, SupervisedFinetune, TrainLoop, train_as_xtuner

if importlib.util.find_spec('src') and importlib.util.find_spec('src.optimisers'):
    from src.datasets.samplers.multi_source_sampler import FixedBatchMultiSourceSampler
    from src.optimisers.constructor import MAROptimWrapperConstructor
    from src.runners.custom_runner import CustomRunner

    def train_as_harmon():
        runpy.run_module('scripts.train', run_name='__main__')
else:
    from stand_ins import (
        CustomRunner,
        FixedBatchMultiSourceSampler,
        MAROptimWrapperConstructor,
        train_as_harmon,
    )

__all__ = [
    'CustomRunner',
    'FixedBatchMultiSourceSampler',
    'LengthGroupedSampler',
    'MAROptimWrapperConstructor',
    'SupervisedFinetune',
    'TrainLoop',
    'train_as_harmon',
    'train_as_xtuner',
]


class TinyHarmon(ToyNet):
    """As in Harmon, the frozen part is left out of checkpoints."""

    def __init__(self, dropout=0.0):
        super().__init__(dropout)
        self.embed.requires_grad_(False)
        self.blocks = torch.nn.ModuleDict(zip(['llm', 'mar', 'diffloss'], self.blocks))

    def forward(self, inputs, target, mode):
        x = self.embed(inputs)
        for block in self.blocks.values():
            x = x + self.dropout(block(x).tanh())
        return dict(loss=(self.head(self.norm(x)).squeeze(-1) - target).pow(2).mean())

    def state_dict(self, *args, **kwargs):
        whole = super().state_dict(*args, **kwargs)
        return OrderedDict(item for item in whole.items() if 'embed' not in item[0])


class Collate:
    def __init__(self, keys):
        self.keys = keys

    def __call__(self, samples):
        return {key: torch.stack([sample[key] for sample in samples]) for key in self.keys}


def two_sources():
    return torch.utils.data.ConcatDataset([ToyData(10), ToyData(22)])


class Texts(torch.utils.data.Dataset):
    length = [6] * 20

    def __len__(self):
        return len(self.length)

    def __getitem__(self, index):
        tokens = torch.randint(32, (6,), generator=torch.Generator().manual_seed(index))
        return dict(data=dict(input_ids=tokens, labels=tokens))


def tiny_llm():
    import transformers

    sizes = dict(vocab_size=32, hidden_size=8, intermediate_size=8, num_hidden_layers=1)
    config = transformers.Qwen2Config(**sizes, num_attention_heads=2, num_key_value_heads=2)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return transformers.Qwen2ForCausalLM(config)
