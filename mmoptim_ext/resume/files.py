"""Owns a run's checkpoint files: the last good one is on disk at every moment."""

import functools
import math
import os
import shutil
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from mmengine.dist import all_gather_object, broadcast_object_list, is_main_process
from mmengine.fileio import HardDiskBackend, LocalBackend
from mmengine.hooks import CheckpointHook
from mmengine.runner import Runner, save_checkpoint
from torch.nn.parameter import is_lazy

from ..checkpoints.claim import claim
from ..checkpoints.files import EXTRA_TEMPLATE, list_checkpoints, step_of, write_atomically
from ..checkpoints.foresight import checkpoint_hooks
from ..checkpoints.version import KEY
from ..checks import ConfigError
from ..compat.fsdp import local_share
from ..compat.runners import replaced, replaced_function, saves_on_all_ranks
from ..logs import log, warn
from .averaging import prepare_optimizers
from .run import RunPart

_NONFINITE = 'nonfinite.pth'


def magnitudes(runner: Runner) -> list[float]:
    """Return a norm of this rank's share of each weight, which is finite only if all of it is."""
    trained = (p for p in runner.model.parameters() if p.requires_grad and not is_lazy(p))
    shares = (local_share(getattr(p, 'ds_tensor', p).detach()) for p in trained)  # ZeRO-3's piece
    norms = [torch.linalg.vector_norm(share, math.inf).float() for share in shares if share.numel()]
    return torch.stack([norm.to(norms[0].device) for norm in norms]).tolist() if norms else []


def _nonfinite(runner: Runner) -> int:
    return sum(not math.isfinite(norm) for norm in magnitudes(runner))


def _is_local(hook: CheckpointHook) -> bool:
    backend = getattr(hook.file_backend, 'backend', hook.file_backend)
    return isinstance(getattr(backend, 'client', backend), LocalBackend | HardDiskBackend)


class _DeferredRemoval:
    """CheckpointHook's file back end, which would otherwise delete before it writes."""

    def __init__(self, backend: Any, defer: Callable[[str], None]) -> None:
        self.backend = backend
        self.remove = self.rmtree = defer

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)['backend'], name)


class Files(RunPart):
    """Writes atomically, deletes afterwards, and deletes only in the run's own folder.

    Attributes:
        latest: The newest checkpoint that this run has written and can resume from.
        latest_time: When that was, by `time.monotonic`.
        is_up_to_date: Has nothing been trained or validated since?
    """

    priority = 95  # after CheckpointHook

    def attach(self, runner: Runner, stack: ExitStack) -> None:
        refusal: list[Any] = [None]
        if is_main_process():
            try:
                stack.enter_context(claim(runner.work_dir))
            except ConfigError as error:
                refusal = [error]
        broadcast_object_list(refusal)
        if refusal[0]:
            raise refusal[0]
        self.stack, self.hooks = stack, checkpoint_hooks(runner)
        self.pending_removals: list[tuple[CheckpointHook, str]] = []
        self.latest: str | None = None
        self.latest_time, self.is_up_to_date = time.monotonic(), self.run.loaded is not None
        self._nonfinite_at_start, self._has_refused = _nonfinite(runner), False
        self._given_out_dirs = [hook.out_dir for hook in self.hooks]
        save = functools.partial(self._save, runner.save_checkpoint)
        stack.enter_context(replaced(runner, 'save_checkpoint', save))

    def before_train(self, runner: Runner) -> None:
        for hook, given in zip(self.hooks, self._given_out_dirs):
            if self.run.loaded is not None:
                self._adopt(hook)
            elif found := list_checkpoints(runner.work_dir, given, hook.filename_tmpl):
                warn(
                    f'{found[0]} is from an earlier run, and this one starts from the beginning '
                    'and may overwrite it. To go on from it, stop now and pass --resume.'
                )
            backend = _DeferredRemoval(hook.file_backend, functools.partial(self._defer, hook))
            self.stack.enter_context(replaced(hook, 'file_backend', backend))
            if is_main_process():
                for partial in Path(hook.out_dir).glob('.*.partial'):
                    partial.unlink(missing_ok=True)
        # A kill may have come between the checkpoint and the deletions that waited for it.
        for index, name in self.run.loaded.record.get('removals', ()) if self.run.loaded else ():
            for hook in self.hooks[index : index + 1]:
                self._defer(hook, hook.file_backend.join_path(hook.out_dir, name))

    def _adopt(self, hook: CheckpointHook) -> None:
        """A checkpoint knows the best and the last file by their paths in the run that wrote it."""
        hub, join = self.runner.message_hub, hook.file_backend.join_path
        if last := hub.get_info('last_ckpt'):
            last = join(hook.out_dir, os.path.basename(last))
            hook.last_ckpt = last if hook.file_backend.exists(last) else None
        several = getattr(hook, 'best_ckpt_path_dict', {})
        places = [(several, key, f'best_ckpt_{key}') for key in several]
        for holder, key, info in places or [(vars(hook), 'best_ckpt_path', 'best_ckpt')]:
            if theirs := holder.get(key):
                holder[key] = own = join(hook.out_dir, os.path.basename(theirs))
                hub.update_info(info, own)
                is_missing = os.path.isfile(theirs) and not os.path.exists(own)
                if is_missing and is_main_process() and _is_local(hook):
                    with open(theirs, 'rb') as source:
                        write_atomically(Path(own), functools.partial(shutil.copyfileobj, source))
                    log(f'The best checkpoint so far is copied from {theirs}.')

    def before_save_checkpoint(self, runner: Runner, checkpoint: dict) -> None:
        checkpoint[KEY]['removals'] = [
            (self.hooks.index(hook), os.path.relpath(path, hook.out_dir))
            for hook, path in self.pending_removals
        ]

    def _defer(self, hook: CheckpointHook, path: str) -> None:
        if is_main_process() and Path(hook.out_dir).resolve() in Path(path).resolve().parents:
            self.pending_removals.append((hook, path))

    def _save(self, save: Callable, out_dir: str, filename: str, *args: Any, **kwargs: Any) -> None:
        """Wrap `runner.save_checkpoint`."""
        is_finite = _nonfinite(self.runner) <= self._nonfinite_at_start
        if saves_on_all_ranks(self.runner):
            is_finite = all(all_gather_object(is_finite))
        with replaced_function('save_checkpoint', self._write):
            save(out_dir, filename if is_finite else _NONFINITE, *args, **kwargs)
        removals, self.pending_removals = self.pending_removals, []
        path = os.path.join(out_dir, filename)
        if not is_finite:
            warn(
                f'Some weights are not finite, so {path} is saved as {_NONFINITE}. The earlier '
                'checkpoints stay.'
            )
            self._has_refused = True
            return
        is_regular = any(hook.last_ckpt == path and hook.save_optimizer for hook in self.hooks)
        if is_regular or filename == EXTRA_TEMPLATE.format(step_of(Path(filename))):
            self.latest, self.latest_time, self.is_up_to_date = path, time.monotonic(), True
            self._remove_extras(Path(path))
        for hook, old in removals:
            backend = hook.file_backend.backend
            if os.path.normpath(old) != os.path.normpath(path) and backend.exists(old):
                (backend.rmtree if backend.isdir(old) else backend.remove)(old)

    def _write(self, checkpoint: dict, filename: str, **options: Any) -> None:
        """Take the place of MMEngine's function, which builds the whole file in memory first."""
        if '://' in filename or not all(map(_is_local, self.hooks)):
            save_checkpoint(checkpoint, filename, **options)  # an object store's put is atomic
        else:
            write_atomically(Path(filename), functools.partial(torch.save, checkpoint))

    def _remove_extras(self, newest: Path) -> None:
        """Delete what signals and the timer had saved earlier in this run."""
        for path in newest.parent.glob(EXTRA_TEMPLATE.format('*')) if is_main_process() else ():
            if path != newest and step_of(path) <= self.runner.iter + 1:
                shutil.rmtree(path) if path.is_dir() else path.unlink()

    def save_extra(self) -> None:
        """Save beside the user's checkpoints, and displace none of them. All ranks call this."""
        runner, hook = self.runner, next(iter(self.hooks), None)
        self.run.gather()
        prepare_optimizers(runner)
        runner.save_checkpoint(
            hook.out_dir if hook else runner.work_dir,
            EXTRA_TEMPLATE.format(self.run.iterations_done(runner)),
            hook and hook.file_client_args,
            save_param_scheduler=runner.param_schedulers is not None,
            by_epoch=False,
            backend_args=hook and hook.backend_args,
        )
        self._point_to_latest()

    def _point_to_latest(self) -> None:
        if self.latest is not None and is_main_process():
            pointer = Path(self.runner.work_dir, 'last_checkpoint')
            write_atomically(pointer, lambda file: file.write(os.fsencode(self.latest or '')))

    def before_train_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None) -> None:
        self.is_up_to_date = False

    def after_train_epoch(self, runner: Runner, *args: Any, **kwargs: Any) -> None:
        if self._has_refused:  # CheckpointHook has pointed to a file that was not written
            self._has_refused = False
            self._point_to_latest()
            for hook in self.hooks:
                hook.last_ckpt = self.latest

    after_train_iter = after_val_epoch = after_train_epoch
