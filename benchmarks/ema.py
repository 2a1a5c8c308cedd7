"""Times one update of a weight average, and counts its memory. Run it from the repository root."""

import argparse
import time
from functools import partial
from types import SimpleNamespace

import torch
from mmengine.hooks import EMAHook
from mmengine.optim import OptimWrapper
from step.measure import race
from step.models import MODELS

from mmoptim_ext import FastEMAHook
from mmoptim_ext.update.controller import Controller

MOMENTUM = 2e-4


def stand_in_runner(model):
    """Return the attributes of a Runner that the hooks read."""
    wrapper = OptimWrapper(torch.optim.SGD(model.parameters(), lr=0.1))
    return SimpleNamespace(
        model=model, optim_wrapper=wrapper, hooks=[], world_size=1, iter=0, max_iters=1
    )


def started(hook, runner):
    hook.before_run(runner)
    hook.before_train(runner)
    return partial(hook.after_train_iter, runner, 0)


def measure(name, seconds, clock):
    model = MODELS[name]()
    runner = stand_in_runner(model)
    stock, ours = EMAHook(momentum=MOMENTUM), FastEMAHook(momentum=MOMENTUM)
    stock_update, move = started(stock, runner), started(ours, runner)
    controller = Controller.of(runner.optim_wrapper)
    controller.start()
    part = controller.parts['average']

    def our_update():  # all that an update adds, without the optimizer's own step
        part.before_update()
        part.after_update()
        move()

    weights = [param.detach() for param in model.parameters()]
    bare = partial(torch._foreach_lerp_, [w.clone() for w in weights], weights, MOMENTUM)
    times = race(dict(stock=stock_update, ours=our_update, bare=bare), seconds, clock=clock)
    kept = sum(shadow.average.nbytes for shadow in ours.ema_model.tracked)
    cells = [f'{timing.median:.2f} ± {timing.spread:.2f}' for timing in times.values()]
    cells += [f'{times["ours"].median / times["bare"].median:.2f}']
    cells += [f'{times["stock"].median / times["ours"].median:.1f}']
    cells += [f'{kept / sum(w.numel() for w in weights):g}']
    print(f'| {name} | {" | ".join(cells)} |', flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('--seconds', type=float, default=5, help='for each model')
    parser.add_argument('--cpu-time', action='store_true', help='for a busy machine')
    args = parser.parse_args()
    print(
        '| model | `EMAHook` | ours | `_foreach_lerp_` | ours / `_foreach_lerp_` | stock / ours '
        '| bytes a parameter |'
    )
    print('|---' + '|--:' * 6 + '|')
    for name in ('large', 'small', 'deep'):
        measure(name, args.seconds, time.process_time if args.cpu_time else time.perf_counter)


if __name__ == '__main__':
    main()
