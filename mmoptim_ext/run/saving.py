"""Writes a run's checkpoints so that the last good one is on disk at every moment."""

import contextlib
import functools
import itertools
import math
import os
import shutil
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from mmengine.dist import is_main_process
from mmengine.fileio import HardDiskBackend, LocalBackend
from mmengine.hooks import CheckpointHook
from mmengine.runner import Runner, save_checkpoint
from torch.nn.parameter import is_lazy

from ..checkpoints.files import EXTRA_TEMPLATE, step_of, write_atomically
from ..checkpoints.foresight import SAVING_EVENTS, checkpoint_hooks, may_save
from ..compat.fsdp import local_share
from ..compat.runners import replaced, replaced_function, saves_on_all_ranks
from ..logs import warn
from . import ranks
from .handover import controllers
from .identity import Identity
from .part import RunPart

_NONFINITE = 'nonfinite.pth'


def magnitudes(runner: Runner) -> list[float]:
    """Return a norm of this rank's share of each weight, which is finite only if all of it is."""
    trained = (p for p in runner.model.parameters() if p.requires_grad and not is_lazy(p))
    shares = (local_share(getattr(p, 'ds_tensor', p).detach()) for p in trained)  # ZeRO-3's piece
    norms = [torch.linalg.vector_norm(share, math.inf).float() for share in shares if share.numel()]
    return torch.stack([norm.to(norms[0].device) for norm in norms]).tolist() if norms else []


def _nonfinite(runner: Runner) -> int:
    """Count the tensors that are not finite. A buffer may hold inf on purpose, as masks do."""
    buffers = (b for b in runner.model.buffers() if not (is_lazy(b) or b.is_sparse or b.is_meta))
    in_buffers = sum(bool(local_share(buffer).isnan().any()) for buffer in buffers)
    return in_buffers + sum(not math.isfinite(norm) for norm in magnitudes(runner))


def is_local(hook: CheckpointHook) -> bool:
    backend = getattr(hook, 'file_backend', LocalBackend())  # it has none until `before_train`
    backend = getattr(backend, 'backend', backend)
    return isinstance(getattr(backend, 'client', backend), LocalBackend | HardDiskBackend)


class _DeferredRemoval:
    """CheckpointHook's file back end, which would otherwise delete before it writes."""

    def __init__(self, backend: Any, defer: Callable[[str], None]) -> None:
        self.backend = backend
        self.remove = self.rmtree = defer

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)['backend'], name)


class Saving(RunPart):
    """Writes atomically, deletes afterwards, and deletes only in the run's own folder.

    Attributes:
        latest: The newest checkpoint that this run can resume from.
        latest_time: When that was written, by `time.monotonic`.
    """

    def attach(self, stack: contextlib.ExitStack) -> None:
        runner, resume = self.runner, self.run.resume
        self.stack, self.hooks = stack, checkpoint_hooks(runner)
        self.identity = self.run.part(Identity)
        self.latest, self.latest_time = resume.path if resume else None, time.monotonic()
        self._latest_iteration = runner.iter if resume else None
        self._removals: list[tuple[CheckpointHook, str]] = []
        self._nonfinite_at_start, self._has_refused = _nonfinite(runner), False
        self._is_prepared = self._is_regular = False
        save = functools.partial(self._save, runner.save_checkpoint)
        stack.enter_context(replaced(runner, 'save_checkpoint', save))
        self._is_on_all_ranks = runner.world_size == 1 or saves_on_all_ranks(runner)
        if runner.world_size > 1:
            for hook, event in itertools.product(self.hooks, SAVING_EVENTS):
                method = functools.partial(self._in_event, hook, event, getattr(hook, event))
                stack.enter_context(replaced(hook, event, method))

    def before_train(self) -> None:
        for hook in self.hooks:
            backend = _DeferredRemoval(hook.file_backend, functools.partial(self._defer, hook))
            self.stack.enter_context(replaced(hook, 'file_backend', backend))
            if is_main_process():
                for partial in Path(hook.out_dir).glob('.*.partial'):
                    partial.unlink(missing_ok=True)
        # A kill may have come between the checkpoint and the deletions that waited for it.
        removals = self.run.resume.record.get('removals', ()) if self.run.resume else ()
        for index, name in removals:
            for hook in self.hooks[index : index + 1]:
                self._defer(hook, hook.file_backend.join_path(hook.out_dir, name))

    def _defer(self, hook: CheckpointHook, path: str) -> None:
        if is_main_process() and Path(hook.out_dir).resolve() in Path(path).resolve().parents:
            self._removals.append((hook, path))

    @contextlib.contextmanager
    def _prepared(self, with_optimizer: bool = True) -> Iterator[None]:
        """Bring to rank 0 all that it needs for the saves in this block. Every rank must enter."""
        with contextlib.ExitStack() as stack:
            if not self._is_prepared:
                if with_optimizer:
                    stack.enter_context(self.run.gathering())
                for controller in controllers(self.runner).values():
                    controller.prepare_save()
                stack.enter_context(replaced(self, '_is_prepared', True))
            yield

    def _in_event(
        self, hook: CheckpointHook, event: str, method: Callable, runner: Runner, **kwargs: Any
    ) -> None:
        """CheckpointHook saves on all ranks. A subclass may not, so all ranks prepare before it."""
        with contextlib.ExitStack() as stack:
            if type(hook) is CheckpointHook:
                stack.enter_context(replaced(self, '_is_on_all_ranks', True))
            elif may_save(runner, event):
                stack.enter_context(self._prepared())
            method(runner, **kwargs)

    def _save(self, save: Callable, out_dir: str, filename: str, *args: Any, **kwargs: Any) -> None:
        """Wrap `runner.save_checkpoint`, whose fourth argument is `save_optimizer`."""
        with_optimizer = args[1] if len(args) > 1 else kwargs.get('save_optimizer', True)
        path = os.path.join(out_dir, filename)
        is_finite = _nonfinite(self.runner) <= self._nonfinite_at_start
        if saves_on_all_ranks(self.runner):
            is_finite = all(ranks.from_all(is_finite))
        is_extra = filename == EXTRA_TEMPLATE.format(step_of(Path(filename)))
        self._is_regular = is_finite and (is_extra or any(h.last_ckpt == path for h in self.hooks))
        # A user's own hook may save on rank 0 alone. Then only that rank's state is saved.
        is_on_all_ranks = self._is_on_all_ranks
        prepared = self._prepared(with_optimizer) if is_on_all_ranks else contextlib.nullcontext()
        with prepared, replaced_function('save_checkpoint', self._write):
            save(out_dir, filename if is_finite else _NONFINITE, *args, **kwargs)
        removals, self._removals = self._removals, []
        if not is_finite:
            warn(
                f'Some weights are not finite, so {path} is saved as {_NONFINITE}. The earlier '
                'checkpoints stay.'
            )
            self._has_refused = True
            return
        self.identity.has_written(filename)
        if self._is_regular and with_optimizer:
            self._note_latest(path)
        for hook, old in removals:
            backend = hook.file_backend.backend
            if os.path.normpath(old) != os.path.normpath(path) and backend.exists(old):
                (backend.rmtree if backend.isdir(old) else backend.remove)(old)

    def before_save(self, checkpoint: dict[str, Any], record: dict[str, Any]) -> None:
        if self._is_regular or 'ranks' in record:
            self.identity.stamp(record)
        record['removals'] = [
            (self.hooks.index(hook), os.path.relpath(path, hook.out_dir))
            for hook, path in self._removals
        ]

    def _write(self, checkpoint: dict, filename: str, **options: Any) -> None:
        """Take the place of MMEngine's function, which builds the whole file in memory first."""
        if '://' in filename or not all(map(is_local, self.hooks)):
            save_checkpoint(checkpoint, filename, **options)  # an object store's put is atomic
        else:
            write_atomically(Path(filename), functools.partial(torch.save, checkpoint))

    def _note_latest(self, latest: str) -> None:
        """What signals and the timer had saved earlier in this run is no longer needed."""
        self.latest, self.latest_time = latest, time.monotonic()
        self._latest_iteration = self.run.progress.iteration
        if not is_main_process():
            return
        for path in Path(latest).parent.glob(EXTRA_TEMPLATE.format('*')):
            if path != Path(latest) and self.identity.is_behind(path, self.run.progress.iteration):
                shutil.rmtree(path) if path.is_dir() else path.unlink()

    def save_extra(self) -> None:
        """Save beside the user's checkpoints, and displace none of them. All ranks call this."""
        runner, hook = self.runner, next(iter(self.hooks), None)
        if ranks.greatest(self._latest_iteration != self.run.progress.iteration):
            with self._prepared():
                runner.save_checkpoint(
                    hook.out_dir if hook else runner.work_dir,
                    EXTRA_TEMPLATE.format(self.run.progress.iteration),
                    hook and hook.file_client_args,
                    save_param_scheduler=runner.param_schedulers is not None,
                    by_epoch=False,
                    backend_args=hook and hook.backend_args,
                )
            self._point_to_latest()
        self.latest_time = time.monotonic()  # also if the save was refused
        ranks.barrier()  # a launcher ends the other ranks when the first one exits

    def _point_to_latest(self) -> None:
        if self.latest is not None and is_main_process():
            self.identity.folder.point_to(self.latest)

    def after_train_epoch(self) -> None:
        if self._has_refused:  # CheckpointHook has pointed to a file that was not written
            self._has_refused = False
            self._point_to_latest()
            for hook in self.hooks:
                hook.last_ckpt = self.latest

    after_train_iter = after_val_epoch = after_train_epoch
