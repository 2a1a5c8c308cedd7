"""Each recipe's literal values."""

import pytest
from grouping_toys import Box, box, no_decay, plan, values, vit
from torch import nn


def mar():
    return Box(
        pos_embed=(1, 4, 2),
        mask_token=(1, 1, 2),
        scale=(),
        encoder=nn.Linear(2, 2),
        table=Box(bias=(2, 2)),
        diffloss=nn.Linear(2, 2),
    )


def test_mar_has_two_groups_with_no_decay_first():
    groups = plan(mar(), 'MAR').param_groups()
    assert [(group['weight_decay'], group['param_names']) for group in groups] == [
        (0, ['scale', 'encoder.bias', 'table.bias', 'diffloss.weight', 'diffloss.bias']),
        (0.1, ['pos_embed', 'mask_token', 'encoder.weight']),
    ]


def test_mar_reads_an_absent_weight_decay_as_zero():
    assert set(values(mar(), 'weight_decay', 'MAR', dict(type='AdamW', lr=1)).values()) == {0}


def test_no_group_is_empty():
    assert len(plan(nn.LayerNorm(2), 'MAR').param_groups()) == 1


@pytest.mark.parametrize('prefix', ['', 'net.trunk.'])
def test_the_standard_split_asks_the_model_and_its_backbone(prefix):
    declared = dict(
        no_weight_decay=lambda self: {'pos_embed', 'blocks.*.fc1.weight'},
        no_weight_decay_keywords=lambda self: {'_token'},
    )
    model = vit(2, declared)
    if prefix:
        model = Box(pos_embed=(1, 4), query_token=(1, 4), net=Box(trunk=model))
    flat = {name for name, param in model.named_parameters() if param.ndim <= 1}
    listed = ['pos_embed', 'cls_token', 'blocks.0.fc1.weight', 'blocks.1.fc1.weight']
    assert no_decay(model, 'LayerDecay', layer_decay_rate=0.5) == flat | {
        prefix + name for name in listed
    }


def test_the_dcn_factor_covers_dcnv3_and_deformable_attention_but_not_the_mask():
    scaled = ['offset', 'conv_offset', 'sampling_offsets', 'attention_weights']
    model = Box(
        center_feature_scale_proj_weight=(2, 2),
        alpha_beta=(2,),
        **{name: nn.Linear(2, 2) for name in [*scaled, 'mask', 'output_proj']},
    )
    lrs = values(model, 'lr', 'DCN')
    assert {name.split('.')[0] for name, lr in lrs.items() if lr == 1} == {'mask', 'output_proj'}
    assert sum(lr == 0.1 for lr in lrs.values()) == 10


def test_the_dcn_factor_and_its_keywords_can_be_set_on_any_constructor():
    model = Box(offset=(2, 2), shift=(2, 2))
    assert values(model, 'lr', 'MAR', dcn_lr_mult=0.5) == {'offset': 0.5, 'shift': 1}
    assert values(model, 'lr', 'DCN', dcn_keywords=['shift']) == {'offset': 1, 'shift': 0.1}


def test_clip_has_two_groups_with_gains_and_biases_first():
    model = Box(
        logit_scale=(1, 1),
        class_embedding=(4,),
        positional_embedding=(5, 4),
        ln_pre=nn.LayerNorm((2, 2), elementwise_affine=True),
        attn=box('Attention', relative_bias_table=(3, 3), in_proj_weight=(4, 4)),
    )
    first, second = plan(model, 'CLIP', strict=True).param_groups()
    assert (first['weight_decay'], second['weight_decay']) == (0, 0.1)
    assert second['param_names'] == ['positional_embedding', 'attn.in_proj_weight']


def test_clip_warns_of_a_matrix_caught_by_accident_until_a_rule_restores_its_decay():
    model = Box(subnet=nn.Linear(2, 2), adaln=nn.Linear(2, 2))
    made = plan(model, 'CLIP')
    assert {entry.weight_decay for entry in made.entries} == {0}
    assert 'subnet.weight, adaln.weight' in made.warnings[0]
    restored = no_decay(model, 'CLIP', rules=[dict(min_ndim=2, weight_decay=0.1)])
    assert restored == {'subnet.bias', 'adaln.bias'}


def test_the_standard_split_follows_mambas_mark():
    model = Box(A_log=(4, 2), offset=nn.Linear(2, 2, bias=False))
    model.A_log._no_weight_decay = True
    assert no_decay(model, 'DCN') == {'A_log'}
