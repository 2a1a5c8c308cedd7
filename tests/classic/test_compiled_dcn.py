"""The DCN factor on mmcv's compiled operators."""

import pytest
import torch
from torch import nn

from mmoptim_ext import DCNOptimWrapperConstructor, param_groups

pytest.importorskip('mmcv._ext')
ops = pytest.importorskip('mmcv.ops')


@pytest.mark.parametrize('name', ['ModulatedDeformConv2dPack', 'DeformConv2dPack'])
def test_offsets_train_at_a_tenth_of_the_lr(name):
    torch.manual_seed(0)
    model = nn.Sequential(getattr(ops, name)(2, 2, 3, padding=1), nn.Conv2d(2, 1, 1))
    wrapper = DCNOptimWrapperConstructor(dict(optimizer=dict(type='SGD', lr=0.1)))(model)
    images, losses = torch.randn(2, 2, 6, 6), []
    for _ in range(10):
        loss = (model(images) - images[:, :1]).square().mean()
        grads = torch.autograd.grad(loss, list(model.parameters()), retain_graph=True)
        before = [param.detach().clone() for param in model.parameters()]
        wrapper.update_params(loss)
        losses.append(loss.item())
        for (tensor, param), old, grad in zip(model.named_parameters(), before, grads):
            lr = 0.01 if 'conv_offset' in tensor else 0.1
            assert grad.abs().max() > 1e-3
            torch.testing.assert_close(old - param, lr * grad, rtol=0, atol=1e-7)
    assert losses[-1] < losses[0]


def test_deformable_attention_scales_its_offsets_and_weights():
    groups = param_groups(ops.MultiScaleDeformableAttention(16, 2), 1.0, dcn_lr_mult=0.1)
    assert {g['lr']: {name.split('.')[0] for name in g['param_names']} for g in groups} == {
        0.1: {'sampling_offsets', 'attention_weights'},
        1.0: {'value_proj', 'output_proj'},
    }


def test_mmengines_dcn_key_on_top_of_ours_earns_a_warning():
    model = ops.ModulatedDeformConv2dPack(2, 2, 3)
    with pytest.warns(UserWarning, match='dcn_lr_mult and dcn_offset_lr_mult both scale'):
        param_groups(model, 1.0, dcn_lr_mult=0.1, dcn_offset_lr_mult=0.1)
