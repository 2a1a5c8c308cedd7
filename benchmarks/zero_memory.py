"""Measures the bytes that a rank holds for each parameter, with and without ZeRO.

Usage: torchrun --master_addr 127.0.0.1 --nproc_per_node 2 benchmarks/zero_memory.py
"""

import torch
import torch.distributed as dist
from mmengine.logging import MMLogger
from torch import nn

from mmoptim_ext import MAROptimWrapperConstructor

OPTIMIZERS = [
    dict(type='AdamW'),
    dict(type='SGD', momentum=0.9, nesterov=True),
    dict(type='FastLamb'),
]


def state_bytes(optimizer: dict) -> float:
    """Return the bytes of optimizer state for each parameter, on the rank that has most."""
    model = nn.ModuleList(nn.TransformerEncoderLayer(192, 4, 768) for _ in range(12))
    wrapper = MAROptimWrapperConstructor(dict(optimizer=dict(optimizer, lr=1e-3)))(model)
    wrapper.update_params(sum(param.sum() for param in model.parameters()))
    values = [value for state in wrapper.optimizer.state.values() for value in state.values()]
    held = torch.tensor(sum(value.nbytes for value in values if torch.is_tensor(value)))
    dist.all_reduce(held, dist.ReduceOp.MAX)
    return held.item() / sum(param.numel() for param in model.parameters())


if __name__ == '__main__':
    dist.init_process_group('gloo')
    MMLogger.get_instance('quiet', log_level='ERROR')
    for plain in OPTIMIZERS:
        sharded = dict(plain, type='ZeroShardedOptimizer', optimizer_type=plain['type'])
        whole, share = state_bytes(plain), state_bytes(sharded)
        if dist.get_rank() == 0:
            print(
                f'{plain["type"]:9} {whole:.3f} plain, {share:.3f} on {dist.get_world_size()} ranks'
            )
    dist.destroy_process_group()
