"""Ways to cut the cost per tensor of an AdamW step, each in its barest form, beside ours."""

from collections.abc import Callable
from functools import partial

import torch
from torch import nn

from . import contenders, measure

_kernel = partial(contenders.bare_kernel, 'AdamW')


def _on_one_thread(task: Callable[[], None]) -> None:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    task()
    torch.set_num_threads(threads)


def time_variants(model: nn.Module, seconds: float) -> dict[str, measure.Timing]:
    measure.give_gradients(model)
    pairs = [(param.detach(), param.grad) for param in model.parameters()]
    weights, grads = map(list, zip(*pairs))
    vectors, vector_grads = map(list, zip(*(pair for pair in pairs if pair[0].ndim == 1)))
    matrix_kernel = _kernel(*map(list, zip(*(pair for pair in pairs if pair[0].ndim > 1))))
    vector_kernel = _kernel(vectors, vector_grads)

    packed, packed_grads = torch.cat(vectors), torch.cat(vector_grads)
    packed_kernel = _kernel([packed], [packed_grads])
    parts = packed.split([len(vector) for vector in vectors])

    def pack_vectors() -> None:
        matrix_kernel()
        torch.cat(vectors, out=packed)
        torch.cat(vector_grads, out=packed_grads)
        packed_kernel()
        torch._foreach_copy_(vectors, parts)

    flat, flat_grads = (torch.cat([t.flatten() for t in tensors]) for tensors in (weights, grads))
    flat_kernel = _kernel([flat], [flat_grads])

    def gather_grads() -> None:
        torch.cat([grad.view(-1) for grad in grads], out=flat_grads)
        flat_kernel()

    tasks = {
        'ours': contenders.build('ours', 'AdamW', model, layer_decay=False).optimizer.step,
        'the kernel alone, with no checks or counts': _kernel(weights, grads),
        'vectors on one thread': lambda: (matrix_kernel(), _on_one_thread(vector_kernel)),
        'vectors packed into one and copied back': pack_vectors,
        'flat weights, gradients gathered': gather_grads,
        'flat weights and gradients': flat_kernel,
    }
    return measure.race(tasks, seconds)
