"""Compiles each Triton kernel for GPUs that need not be there, and reads the result.

It runs in a process of its own, since the other tests have Triton interpret its kernels.
"""

import re
import runpy
from pathlib import Path

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

KERNELS = runpy.run_path(Path(__file__).parents[2] / 'mmoptim_ext/kernels/triton_kernels.py')
#: The float32 tensors that each stage reads, and those that it writes.
STAGES = {
    'norm': (1, 0),
    'average': (2, 1),
    'sgd': (2, 1),
    'sgd momentum': (3, 2),
    'adam': (4, 3),
    'lamb moments': (4, 2),
    'lamb apply': (3, 1),
    'muon momentum': (2, 1),
    'muon pack': (2, 1),
    'muon apply': (2, 1),
}
TYPES = dict(owners='*i32', table='*i64') | dict.fromkeys(['max_norm', 'limit', 'scale'], 'fp32')
TYPES |= dict.fromkeys(['rates', 'stats', 'sums', 'packed', 'norm', 'counts'], '*fp32')
TYPES |= dict.fromkeys(['left', 'right', 'added', 'out'], '*fp16') | dict(beta='fp32', alpha='fp32')


def compiled(name, arch, warps, types=(), aligned=(), **constants):
    kernel, types = KERNELS[name], TYPES | dict(types)
    signature = {
        a: 'constexpr' if a in constants else types.get(a, 'i32') for a in kernel.arg_names
    }
    hints = {
        (index,): [['tt.divisibility', 16]]
        for index, argument in enumerate(kernel.arg_names)
        if signature[argument][0] == '*' or argument in aligned
    }
    source, target = ASTSource(kernel, signature, constants, hints), GPUTarget('cuda', arch, 32)
    return triton.compile(source, target=target, options=dict(num_warps=warps, num_stages=3)).asm


def check_walk(arch, stage, half, packed):
    constants = dict(STAGE=stage, HALF=half, LOW=half, BLOCK=2048)
    asm = compiled('walk', arch, 8, dict(packed=packed), **constants)
    found = [len(re.findall(rf'{kind}\.global\.v4', asm['ptx'])) for kind in ('ld', 'st')]
    # A thread has 8 elements, so it moves a float32 tensor in two accesses and the others in one.
    wanted = [2 * count for count in STAGES[stage]]
    if packed == '*fp16':
        wanted[stage == 'muon pack'] -= 1
    if half and stage not in ('average', 'lamb apply', 'muon apply'):
        wanted[0] -= 1  # the gradient; a weight and its remainder make up for each other
    assert found == wanted, (arch, stage, half, found, wanted)


for arch in 80, 90:
    for index, stage in enumerate(STAGES):
        # Each stage has both dtypes on one GPU or the other, and Adam has both on each.
        for half in (False, True) if stage == 'adam' else [(index + arch // 10) % 2 == 0]:
            is_packed = stage in ('muon pack', 'muon apply')
            check_walk(arch, stage, half, '*fp16' if is_packed and arch == 90 else '*fp32')
    compiled('count', arch, 4, BLOCK=128)
    compiled('add_up', arch, 4, BLOCK=2048)
    sizes = dict(INNER=3072, TILE=128, DEPTH=64, ADDS=True, left_inner=1, right_inner=1)
    asm = compiled('symmetric', arch, 8, aligned=('side', 'left_row', 'right_column'), **sizes)
    assert ('wgmma' if arch == 90 else 'mma.sync') in asm['ptx'] and 'cp.async' in asm['ptx']
