"""The structural map on models from transformers, against the usual formula."""

import re

import pytest
import torch
from grouping_toys import exponents, values

from mmoptim_ext import ConfigError

transformers = pytest.importorskip('transformers')

DEPTH = 3


def build(model_type, auto='AutoModel', **sizes):
    with torch.device('meta'):
        config = transformers.AutoConfig.for_model(model_type, **sizes)
        return getattr(transformers, auto).from_config(config)


def usual(name, stem):
    """`stem` is a regex for the names that lie below the blocks; they are listed for each model."""
    if block := re.search(r'\.(\d+)\.', name):
        return DEPTH - int(block[1])
    return DEPTH + 1 if re.search(stem, name) else 0


@pytest.mark.parametrize(
    ('model_type', 'auto', 'stem', 'sizes'),
    [
        ('bert', 'AutoModelForMaskedLM', r'^bert\.embeddings', {}),
        ('bert', 'AutoModelForSequenceClassification', r'^bert\.embeddings', {}),
        ('gpt2', 'AutoModelForCausalLM', 'wte|wpe', {}),
        ('opt', 'AutoModelForCausalLM', 'embed_|project_in', dict(word_embed_proj_dim=16)),
        ('llama', 'AutoModelForCausalLM', 'embed_tokens', {}),
        ('mixtral', 'AutoModelForCausalLM', 'embed_tokens', {}),
        ('vit', 'AutoModelForImageClassification', 'embeddings', {}),
        ('dinov2', 'AutoModel', 'embeddings', {}),
        ('dinov2_with_registers', 'AutoModelForImageClassification', 'embeddings', {}),
    ],
)
def test_one_key_gives_the_usual_formula(model_type, auto, stem, sizes):
    model = build(model_type, auto, num_hidden_layers=DEPTH, **sizes)
    assert exponents(model) == {name: usual(name, stem) for name, _ in model.named_parameters()}


@pytest.mark.parametrize(
    ('model_type', 'sizes', 'towers', 'stem'),
    [
        (
            'clip',
            {key: dict(num_hidden_layers=DEPTH) for key in ('text_config', 'vision_config')},
            ['text_model', 'vision_model'],
            'embeddings|pre_layrnorm',
        ),
        ('t5', dict(num_layers=DEPTH), ['encoder', 'decoder'], 'shared'),
    ],
)
def test_two_towers_need_a_rule_each(model_type, sizes, towers, stem):
    model = build(model_type, **sizes)
    with pytest.raises(ConfigError, match='.*'.join(towers)):
        exponents(model)
    found = exponents(model, rules=[dict(match=tower, layer_decay_rate=0.5) for tower in towers])
    assert found == {name: usual(name, stem) for name, _ in model.named_parameters()}


def test_eomts_upscaling_head_is_no_tower():
    if not hasattr(transformers, 'EomtConfig'):
        pytest.skip('transformers 4.53 added it')
    model = build('eomt', 'AutoModelForUniversalSegmentation', num_hidden_layers=DEPTH)
    lrs = values(model, 'lr', layer_decay_rate=0.5, strict=False)
    for name, lr in lrs.items():
        is_encoder = name.startswith(('embeddings', 'layers'))
        assert lr == (0.5 ** usual(name, 'embeddings') if is_encoder else 1), name


def test_the_convnext_map():
    def layer(name):
        if found := re.search(r'stages\.(\d)\.(?:layers\.(\d+))?', name):
            return [1, 2, 3 + int(found[2] or 0) // 3, 12][int(found[1])]
        return 0 if 'embeddings' in name else 13

    model = build('convnext', 'AutoModelForImageClassification', depths=[3, 3, 27, 3])
    expected = {name: 13 - layer(name) for name, _ in model.named_parameters()}
    assert exponents(model, layer_map='convnext') == expected


def test_the_resnet_map():
    def layer(name):
        if found := re.search(r'stages\.(\d)\.layers\.(\d+)', name):
            return [1, 2 + int(found[2]) // 2, 4 + int(found[2]) // 3, 6][int(found[1])]
        return 0 if 'embedder' in name else 7

    model = build('resnet', 'AutoModelForImageClassification')
    expected = {name: 7 - layer(name) for name, _ in model.named_parameters()}
    assert exponents(model, layer_map='resnet') == expected
