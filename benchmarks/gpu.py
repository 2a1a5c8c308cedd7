"""Times whole updates and whole iterations on a GPU, beside peers and the memory floor.

    python benchmarks/gpu.py resnet50 hrnet_w32 vit_base_patch16_224 llama    # needs timm
    python benchmarks/gpu.py --quick                                          # needs only torch

An update is layer decay, clipping, the step, `zero_grad`, and for AdamW a schedule and an EMA. It
is timed from an idle device to an idle device. A peer that is not installed is left out. With no
GPU, `--quick` tries the script itself on a tiny model.
"""

import argparse
import contextlib
import gc
import importlib
import statistics
import tempfile
import time
import uuid

import torch
import torch.distributed as dist
from mmengine.hooks import Hook
from mmengine.logging import MMLogger
from mmengine.model import BaseModel, ExponentialMovingAverage
from mmengine.optim import CosineAnnealingLR, build_optim_wrapper
from mmengine.runner import Runner
from step.models import MODELS, Stack
from torch import nn

from mmoptim_ext import FastMuon, WarmupAnnealingLR, param_groups
from mmoptim_ext.ema.average import WeightAverage

DEVICE = 'cuda' if torch.cuda.is_available() else 'cpu'
ROUNDS = 12 if DEVICE == 'cuda' else 1
#: The bytes that an update must read and write for each parameter.
FLOORS = {'AdamW, EMA': 44, 'AdamW, EMA, bfloat16': 40, 'AdamW, FSDP2': 32, 'LAMB': 44}
RATES = dict(lr=1e-5, weight_decay=0.05)


class Net(BaseModel):
    """One of `MODELS`, a Llama of 0.8B parameters or a model of timm's, on a fixed batch."""

    def __init__(self, name):
        super().__init__()
        with torch.device(DEVICE):
            if name == 'llama':
                from transformers import LlamaConfig, LlamaForCausalLM

                sizes = dict(hidden_size=2048, intermediate_size=5632, num_hidden_layers=16)
                self.net = LlamaForCausalLM(LlamaConfig(**sizes, num_key_value_heads=4))
                tokens = torch.randint(255, (1, 1024))
                self.loss = lambda: self.net(tokens, labels=tokens, use_cache=False).loss
            elif name in (*MODELS, 'tiny') and not (name == 'resnet50' and optional('timm')):
                self.net = Stack(32, 2) if name == 'tiny' else MODELS[name]()
                self.loss = lambda: self.net()
            else:
                self.net = importlib.import_module('timm').create_model(name, pretrained=False)
                images = torch.randn(32, 3, 224, 224)
                self.loss = lambda: self.net(images).logsumexp(1).mean()

    def forward(self, *args, **kwargs):
        return dict(loss=self.loss())


def optional(name):
    with contextlib.suppress(ImportError, RuntimeError):
        return importlib.import_module(name)


def now():
    if DEVICE == 'cuda':
        torch.cuda.synchronize()
    return time.perf_counter()


def milliseconds(calls, before=lambda: None):
    times = []
    for _ in range(3 + ROUNDS):
        before()
        start = now()
        for call in calls:
            call()
        times.append(now() - start)
    return 1e3 * statistics.median(times[3:])


def wrapper_cfg(is_ours, optimizer='AdamW'):
    cfg = dict(optimizer=dict(type=optimizer, **RATES), clip_grad=dict(max_norm=1.0))
    cfg['paramwise_cfg'] = dict(flat_decay_mult=0)
    if is_ours:
        cfg['constructor'] = 'GroupedOptimWrapperConstructor'
        cfg['paramwise_cfg']['layer_decay_rate'] = 0.9
    return cfg


def merged_groups(model):
    groups = param_groups(model, **RATES, flat_decay_mult=0, layer_decay_rate=0.9)
    return [{key: group[key] for key in ('params', *RATES)} for group in groups]


def ours(model, kind):
    wrapper = build_optim_wrapper(
        model, wrapper_cfg(True, 'FastLamb' if kind == 'LAMB' else 'AdamW')
    )
    calls = [wrapper.step, wrapper.zero_grad]
    if 'AdamW' in kind:
        calls.append(WarmupAnnealingLR(wrapper, by_epoch=False, end=1000).step)
    if 'EMA' in kind:
        average = WeightAverage(None, False)
        average.bind(model, {})
        average.track_what_trains(set(model.parameters()))
        calls.append(lambda: average.move(1e-3, [wrapper.optimizer.state]))
    return calls


def stock(model, kind):
    wrapper, average = (
        build_optim_wrapper(model, wrapper_cfg(False)),
        ExponentialMovingAverage(model),
    )
    schedule = CosineAnnealingLR(wrapper, by_epoch=False, end=1000)
    return wrapper.step, wrapper.zero_grad, schedule.step, lambda: average.update_parameters(model)


def by_hand(model, kind):
    """What a careful user writes: merged groups, `fused=True` and `_foreach_lerp_`."""
    optimizer, params = torch.optim.AdamW(merged_groups(model), fused=True), [*model.parameters()]
    calls = [lambda: nn.utils.clip_grad_norm_(params, 1.0), optimizer.step, optimizer.zero_grad]
    calls.append(torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 1000).step)
    if 'EMA' in kind:
        weights = [param.detach() for param in params]
        averages = [weight.clone() for weight in weights]
        calls.append(lambda: torch._foreach_lerp_(averages, weights, 1e-3))
    return calls


def peer(module, name, arguments=merged_groups, **options):
    def build(model, kind):
        if cls := getattr(optional(module), name, None):
            optimizer = cls(arguments(model), **options)
            return optimizer.step, optimizer.zero_grad
        return None

    return build


CONTENDERS = {
    'AdamW, EMA': dict(ours=ours, stock=stock, by_hand=by_hand),
    'AdamW, EMA, bfloat16': dict(ours=ours, stock=stock, by_hand=by_hand),
    'AdamW, FSDP2': dict(ours=ours, by_hand=by_hand),
    'LAMB': dict(
        ours=ours,
        timm=peer('timm.optim', 'Lamb', always_adapt=True),
        apex=peer('apex.optimizers', 'FusedLAMB'),
    ),
    'Muon': dict(
        ours=lambda matrices, kind: [FastMuon(matrices, **RATES).step],
        torch=peer('torch.optim', 'Muon', list, **RATES),
        dion=peer('dion', 'Muon', list, **RATES),
    ),
}


def subject(name, kind):
    model = Net(name).net
    if kind == 'Muon':
        groups = param_groups(model, **RATES, optimizer='FastMuon')
        hidden = (p for group in groups if group['use_muon'] for p in group['params'])
        return nn.ParameterList(param.detach().flatten(1).clone() for param in hidden)
    if 'FSDP2' in kind:
        from torch.distributed.fsdp import fully_shard

        if not dist.is_initialized():
            backend = 'nccl' if DEVICE == 'cuda' else 'gloo'
            dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
        return fully_shard(model)
    return model.bfloat16() if 'bfloat16' in kind else model


def time_updates(name, kind, ms_per_byte):
    model = subject(name, kind)
    pairs = [(param, torch.randn_like(param) / 100) for param in model.parameters()]

    def give_gradients():
        for param, grad in pairs:
            param.grad = grad

    times = {}
    for label, build in CONTENDERS[kind].items():
        if calls := build(model, kind):
            times[label] = milliseconds(calls, give_gradients)
        del calls
        gc.collect()
    floor = FLOORS.get(kind, 0) * sum(param.numel() for param, _ in pairs) * ms_per_byte
    report(f'{kind} | {name}', times, f'{floor:.2f}' if floor else '')


class Stopwatch(Hook):
    priority = 'LOWEST'

    def __init__(self):
        self.marks = []

    def after_train_iter(self, runner, batch_idx, **_):
        if runner.iter in (3, 3 + 2 * ROUNDS):
            self.marks.append(now())


def time_iterations(name):
    """A Runner with bfloat16 autocast, clipping, AdamW, a schedule and an EMA."""
    times = {}
    for label, hooks in dict(ours=['FastEMAHook', 'SafeResumeHook'], stock=['EMAHook']).items():
        amp = dict(type='AmpOptimWrapper', dtype='bfloat16') if DEVICE == 'cuda' else {}
        with tempfile.TemporaryDirectory() as folder:
            Runner(
                Net(name),
                folder,
                train_dataloader=torch.utils.data.DataLoader(range(100), collate_fn=lambda _: {}),
                optim_wrapper=wrapper_cfg(label == 'ours') | amp,
                param_scheduler=dict(type='CosineAnnealingLR', by_epoch=False),
                train_cfg=dict(by_epoch=False, max_iters=5 + 2 * ROUNDS),
                custom_hooks=[*(dict(type=hook) for hook in hooks), watch := Stopwatch()],
                default_hooks=dict(checkpoint=None),
                log_level='ERROR',
                experiment_name=uuid.uuid4().hex,
            ).train()
        times[label] = 1e3 * (watch.marks[1] - watch.marks[0]) / (2 * ROUNDS)
    report(f'a whole iteration | {name}', times, '')


def report(title, times, floor):
    own = times.pop('ours')
    peers = ', '.join(f'{label} {ms:.2f}'.replace('_', ' ') for label, ms in times.items())
    ratio = f'{min(times.values()) / own:.1f}' if times else ''
    print(f'| {title} | {own:.2f} | {floor} | {peers} | {ratio} |', flush=True)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument('models', nargs='*', default=['large', 'resnet50', 'deep'])
    parser.add_argument('--quick', action='store_true', help='only a stack as large as ViT-B')
    args = parser.parse_args()
    MMLogger.get_instance('benchmark', log_level='ERROR')
    names = ['large' if DEVICE == 'cuda' else 'tiny'] if args.quick else args.models

    source = torch.ones(2**28 if DEVICE == 'cuda' else 2**20, device=DEVICE)
    target = torch.empty_like(source)
    ms_per_byte = milliseconds([lambda: target.copy_(source)] * 5) / (10 * source.nbytes)
    machine = torch.cuda.get_device_name() if DEVICE == 'cuda' else 'no GPU'
    print(f'{machine}, torch {torch.__version__}, {1e-9 / ms_per_byte:.2f} TB/s, median ms\n')
    print('| task | model | ours | floor | peers | best peer / ours |\n|---|---|--:|--:|---|--:|')
    for name in names:
        time_iterations(name)
    for kind in CONTENDERS:
        for name in names if 'FSDP2' not in kind or torch.__version__ >= '2.6' else ():
            time_updates(name, kind, ms_per_byte)
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == '__main__':
    main()
