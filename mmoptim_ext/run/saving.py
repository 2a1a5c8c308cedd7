"""Writes a run's checkpoints so that the last good one is on disk at every moment."""

import contextlib
import functools
import itertools
import math
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from mmengine.dist import is_main_process
from mmengine.fileio import LocalBackend
from mmengine.hooks import CheckpointHook
from mmengine.runner import Runner, save_checkpoint
from torch.nn.parameter import is_lazy

from ..checkpoints import stores
from ..checkpoints.files import EXTRA_TEMPLATE, RuinedWeights, fits, write_atomically
from ..checkpoints.foresight import SAVING_EVENTS, checkpoint_hooks, may_save
from ..compat.fsdp import local_share
from ..compat.runners import replaced, replaced_function, saves_on_all_ranks
from ..ema.average import training_mode
from . import ranks
from .handover import controllers
from .part import RunPart
from .work_dir import WorkDir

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


class _DeferredRemoval:
    """Wraps CheckpointHook's file back end, since the hook deletes before it writes."""

    def __init__(self, backend: Any, defer: Callable[[Any, str], None]) -> None:
        self.backend = backend
        self.remove = self.rmtree = functools.partial(defer, backend)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)['backend'], name)


class Saving(RunPart):
    """Writes atomically, deletes afterwards, and deletes only the run's own files.

    Attributes:
        latest: The newest checkpoint that this run can resume from.
        latest_time: When that was written, by `time.monotonic`.
    """

    def attach(self, stack: contextlib.ExitStack) -> None:
        runner, resume = self.runner, self.run.resume
        self.stack, self.hooks = stack, checkpoint_hooks(runner)
        self.work_dir = self.run.part(WorkDir)
        self.latest, self.latest_time = resume.path if resume else None, time.monotonic()
        self._latest_iteration = runner.iter if resume else None
        self._removals: list[tuple[Any, str]] = []  # each path with its back end
        self._extra_backend = LocalBackend()  # the hooks get theirs in `before_train`
        # A few tensors may hold inf on purpose. If most do, the run has loaded ruined weights.
        finite = [math.isfinite(norm) for norm in magnitudes(runner)]
        self._nonfinite_at_start = _nonfinite(runner) if 2 * sum(finite) >= len(finite) else 0
        self._is_prepared = False
        save = functools.partial(self._save, runner.save_checkpoint)
        stack.enter_context(replaced(runner, 'save_checkpoint', save))
        self._is_on_all_ranks = runner.world_size == 1 or saves_on_all_ranks(runner)
        if runner.world_size > 1:
            for hook, event in itertools.product(self.hooks, SAVING_EVENTS):
                method = functools.partial(self._in_event, hook, event, getattr(hook, event))
                stack.enter_context(replaced(hook, event, method))

    def before_train(self) -> None:
        if self.run.resume and self.latest == self.run.resume.path:
            self.latest = self.work_dir.resume_target  # it may have been moved
        if self.hooks:
            self._extra_backend = self.hooks[0].file_backend
        for hook in self.hooks:
            backend = _DeferredRemoval(hook.file_backend, self._defer)
            self.stack.enter_context(replaced(hook, 'file_backend', backend))
            if is_main_process():
                for partial in Path(hook.out_dir, hook.filename_tmpl).parent.glob('.*.partial'):
                    partial.unlink(missing_ok=True)

    def _defer(self, backend: Any, path: str) -> None:
        if is_main_process() and self.work_dir.owns(path):
            self._removals.append((backend, path))

    @contextlib.contextmanager
    def _prepared(self, with_optimizer: bool = True) -> Iterator[None]:
        """Gather on rank 0 all that it needs for saves in this block. Every rank must enter."""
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
        # A user's own hook may save on rank 0 alone. Then only that rank's state is saved.
        is_sound = self._is_sound(together := self._is_on_all_ranks)
        path = os.path.join(out_dir, filename := filename if is_sound else _NONFINITE)
        hook = next((hook for hook in self.hooks if hook.last_ckpt == path), None)
        self.work_dir.make_room(path, is_numbered=hook is not None and '{' in hook.filename_tmpl)
        if saves_on_all_ranks(self.runner):  # each may write a shard there
            ranks.barrier()
        prepared = self._prepared(with_optimizer) if together else contextlib.nullcontext()
        model = self.runner.model  # in eval mode, it may have merged an adapter into its weights
        unmerged = contextlib.nullcontext() if model.training else training_mode(model)
        with prepared, unmerged, replaced_function('save_checkpoint', self._write):
            save(out_dir, filename, *args, **kwargs)
        if not is_sound:
            self._stop(f' They are saved as {path}.', together)
        self.work_dir.add(path)
        if hook or fits(filename, EXTRA_TEMPLATE):
            self._note_latest(path, with_optimizer, is_regular=bool(hook))
        self._remove_all_but(path)

    def _is_sound(self, together: bool) -> bool:
        is_sound = _nonfinite(self.runner) <= self._nonfinite_at_start
        return all(ranks.from_all(is_sound)) if together else is_sound

    def _stop(self, note: str, together: bool) -> None:
        if together:
            ranks.barrier()  # a launcher ends the other ranks when the first one exits
        last = f' The last sound checkpoint is {self.latest}.' if self.latest else ''
        raise RuinedWeights(
            f'After iteration {self.run.progress.iteration}, some weights or buffers are not '
            f'finite.{note}{last} Lower the lr, or look for a bad sample.'
        )

    def after_train(self) -> None:
        if not self._is_sound(together=True):  # a run need not end with a save
            self._stop('', together=True)

    def before_save(self, checkpoint: dict[str, Any], record: dict[str, Any]) -> None:
        # If a kill comes before the deletions, the next start moves those files aside.
        self.work_dir.stamp(record, deleted=[path for _, path in self._removals])

    def _write(self, checkpoint: dict, filename: str, **options: Any) -> None:
        """Replace MMEngine's function, which builds the whole file in memory first."""
        if '://' in filename or not all(map(stores.is_local, self.hooks)):
            save_checkpoint(checkpoint, filename, **options)  # an object store's put is atomic
        else:
            write_atomically(Path(filename), functools.partial(torch.save, checkpoint))

    def _note_latest(self, path: str, with_optimizer: bool, is_regular: bool) -> None:
        work_dir = self.work_dir
        work_dir.advance(path, is_regular)  # before the file that `--resume` took is deleted
        if with_optimizer:
            self.latest, self.latest_time = path, time.monotonic()
            self._latest_iteration = self.run.progress.iteration
            extras = (name for name in work_dir.own if fits(Path(name).name, EXTRA_TEMPLATE))
            self._removals += [(self._extra_backend, work_dir.folder.path(name)) for name in extras]

    def _remove_all_but(self, new: str) -> None:
        removals, self._removals, name_of = self._removals, [], self.work_dir.folder.name
        for backend, old in removals:
            if name_of(old) != name_of(new):
                stores.remove(backend, old)
                self.work_dir.own.pop(name_of(old), None)

    def save_extra(self) -> None:
        """Save a `resume_iter` file, which `max_keep_ckpts` ignores. All ranks must call this."""
        runner, hook = self.runner, next(iter(self.hooks), None)
        if ranks.greatest(self._latest_iteration != self.run.progress.iteration):
            with self._prepared(), replaced(self, '_is_on_all_ranks', True):
                runner.save_checkpoint(
                    hook.out_dir if hook else runner.work_dir,
                    EXTRA_TEMPLATE.format(self.run.progress.iteration),
                    hook and hook.file_client_args,
                    save_param_scheduler=runner.param_schedulers is not None,
                    by_epoch=False,
                    backend_args=hook and hook.backend_args,
                )
        self.latest_time = time.monotonic()
        ranks.barrier()  # a launcher ends the other ranks when the first one exits
