"""The argument checks of CUDA's kernels, in front of the CPU's, which make almost none.

They restate `check_foreach_api_restrictions` and `check_fast_path_restrictions` of ATen's
ForeachUtils.h in their strictest form, that of torch 2.1. Later releases allow more: torch 2.13
ignores the stride of a dimension of size 1.
"""

import torch

FUSED = ('_fused_adam_', '_fused_adamw_', '_fused_adagrad_', '_fused_sgd_')
FOREACH = ('_foreach_sub_', '_foreach_mul_', '_foreach_norm', '_foreach_lerp_', '_foreach_copy_')
DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def is_dense(tensor):
    order = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
    return tensor.layout is torch.strided and tensor.permute(order).is_contiguous()


def check_foreach(*arguments, **_):
    """A foreach kernel takes any layout, by a slower route."""
    lists = [argument for argument in arguments if isinstance(argument, list | tuple)]
    assert lists[0] and len({*map(len, lists)}) == 1
    # After an empty last tensor, MultiTensorApply.cuh repeats the one before, or launches nothing.
    assert lists[0][-1].numel() or not any(tensor.numel() for tensor in lists[0])


def check_fused(name, lists, options):
    lists = list(lists)
    steps = None if name == '_fused_sgd_' else lists.pop()
    if (name == '_fused_sgd_' and not options['momentum']) or options.get('amsgrad') is False:
        assert not lists.pop()
    check_foreach(*lists)
    first = lists[0][0]
    assert first.dtype in DTYPES
    for tensors in zip(*lists):
        assert {(t.dtype, t.device) for t in tensors} == {(first.dtype, first.device)}
        assert len({(t.shape, t.stride()) for t in tensors}) == 1 and is_dense(tensors[0])
    if steps is not None:  # these are read as floats in the device's memory, unchecked
        kinds = [(step.dtype, step.device, step.numel()) for step in steps]
        assert kinds == [(torch.float32, first.device, 1)] * len(lists[0])


def enforce(monkeypatch):
    """Make a call that CUDA would refuse an AssertionError. Return the list of the fused calls."""
    calls = []

    def checked(name, kernel):
        def call(*arguments, **options):
            if name in FUSED:
                check_fused(name, arguments, options)
                calls.append(arguments[0])
            else:
                check_foreach(*arguments)
            return kernel(*arguments, **options)

        return call

    for name in (*FUSED, *FOREACH):
        if hasattr(torch, name):
            monkeypatch.setattr(torch, name, checked(name, getattr(torch, name)))
    return calls
