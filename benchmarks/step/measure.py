"""Timing and memory. Contenders take turns within one run, so that they share its noise."""

import gc
import random
import statistics
import time
from collections.abc import Callable, Mapping
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import nn

from . import contenders


class Timing(NamedTuple):
    """Milliseconds."""

    median: float
    spread: float  # half the interquartile range


#: By what is timed ('AdamW', 'SGD', 'LAMB', 'update' or 'iteration'), then by contender.
Timings = dict[str, dict[str, Timing]]


def _wait_for_gpu() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def race(
    tasks: Mapping[Any, Callable[[], Any]],
    seconds: float,
    before_each: Callable[[], Any] = lambda: None,
    clock: Callable[[], float] = time.perf_counter,
) -> dict[Any, Timing]:
    """Run rounds of all tasks in random order: two to warm up, then 5 or more, for `seconds`."""
    times: dict[Any, list[float]] = {key: [] for key in tasks}
    order, shuffle = list(tasks), random.Random(0).shuffle
    gc.collect()
    gc.disable()
    end, rounds = time.perf_counter() + seconds, 0
    while rounds < 7 or time.perf_counter() < end:
        shuffle(order)
        for key in order:
            before_each()
            _wait_for_gpu()
            start = clock()
            tasks[key]()
            _wait_for_gpu()
            times[key].append(1000 * (clock() - start))
        rounds += 1
    gc.enable()
    quartiles = {key: statistics.quantiles(found[2:], n=4) for key, found in times.items()}
    return {key: Timing(middle, (high - low) / 2) for key, (low, middle, high) in quartiles.items()}


def give_gradients(model: nn.Module) -> None:
    for param in model.parameters():
        param.grad = torch.empty_like(param).fill_(0.01)


def time_steps(
    model: nn.Module, wrappers: Mapping[tuple[str, str], Any], seconds: float
) -> Timings:
    """Time `optimizer.step()` beside two limits: the bare kernel, and the floor from an `add_`."""
    give_gradients(model)
    elements = sum(param.numel() for param in model.parameters())
    tasks: dict[Any, Any] = {key: wrapper.optimizer.step for key, wrapper in wrappers.items()}
    weights, grads = map(list, zip(*((p.detach(), p.grad) for p in model.parameters())))
    for optimizer in {optimizer for optimizer, _ in wrappers} - {'LAMB'}:
        tasks[optimizer, 'kernel'] = contenders.bare_kernel(optimizer, weights, grads)
    tasks['add'] = partial(weights[0].new_ones(elements).add_, weights[0].new_ones(elements))
    found = race(tasks, seconds)
    add = found.pop('add')
    timings: Timings = {optimizer: {} for optimizer, _ in found}
    for (optimizer, name), timing in found.items():
        timings[optimizer][name] = timing
    for optimizer, by_name in timings.items():  # `add_` moves three words
        by_name['floor'] = Timing(*(ms * contenders.WORDS[optimizer] / 3 for ms in add))
    return timings


def time_all(model: nn.Module, layer_decay: bool, seconds: float) -> Timings:
    wrappers = {
        (optimizer, name): contenders.build(name, optimizer, model, layer_decay)
        for optimizer in contenders.OPTIONS
        for name in contenders.names(optimizer)
    }
    timings = time_steps(model, wrappers, seconds)

    adamw = {name: wrappers['AdamW', name] for name in contenders.names('AdamW')}
    schedulers = {name: contenders.scheduler(name, wrapper) for name, wrapper in adamw.items()}

    def update(name: str) -> None:
        adamw[name].step()
        adamw[name].zero_grad()
        schedulers[name].step()

    def iteration(name: str) -> None:
        adamw[name].update_params(model())
        schedulers[name].step()

    updates = {name: partial(update, name) for name in adamw}
    timings['update'] = race(updates, seconds / 2, partial(give_gradients, model))
    iterations = {name: partial(iteration, name) for name in ('stock', 'ours')}
    timings['iteration'] = race(iterations, seconds / 2)
    return timings


def peak_megabytes(task: Callable[[], Any]) -> float:
    """Return the most tensor memory that `task` has allocated at any one time."""
    gc.collect()
    with torch.profiler.profile(profile_memory=True) as profile:
        task()
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == '[memory]']
    events.sort(key=lambda event: event.start_ns())
    return max(accumulate(event.nbytes() for event in events)) / 2**20


def costs(model: nn.Module, seconds: float) -> dict[tuple[str, str], tuple[float, float, Timing]]:
    """Return the seconds to build, the peak megabytes and the step time of four contenders."""
    wrappers, found = {}, {}
    torch.optim.SGD(model.parameters())  # the first optimizer pays for imports
    give_gradients(model)
    for key in [('AdamW', 'stock'), ('AdamW', 'ours'), ('LAMB', 'timm'), ('LAMB', 'ours')]:
        optimizer, name = key
        if name in contenders.names(optimizer):
            gc.collect()
            start = time.perf_counter()
            wrappers[key] = contenders.build(name, optimizer, model, layer_decay=False)
            built = time.perf_counter() - start
            step = wrappers[key].optimizer.step
            found[key] = built, peak_megabytes(lambda step=step: (step(), step()))
    timings = time_steps(model, wrappers, seconds)
    return {key: (*figures, timings[key[0]][key[1]]) for key, figures in found.items()}
