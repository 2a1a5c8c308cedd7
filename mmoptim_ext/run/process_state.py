"""What each rank's process holds: its random generators, and the state that its hooks declare."""

from collections import Counter
from typing import Any

import torch
from mmengine.hooks import Hook

from ..checkpoints import declared
from ..checkpoints.foresight import checkpoint_hooks
from .data.random_state import capture, reseed, restore
from .handover import controllers
from .part import RunPart


class RandomState(RunPart):
    """Resumes the generators. Validation has sequences of its own, since a resume may skip it."""

    name = 'random'
    _before_validation: dict | None = None
    _at_epoch_start: dict | None = None

    def state_dict(self) -> dict[str, Any]:
        if self.saved and self.run.repeats_epoch_start:
            return self.saved
        at_epoch_start = self._at_epoch_start if self.run.progress.is_mid_epoch else None
        return (self._before_validation or capture()) | dict(epoch_start=at_epoch_start)

    def before_train(self) -> None:
        if self.saved:  # hooks that see the epoch start again draw what they drew then
            restore(self.saved.get('epoch_start') or self.saved)
            self.run.report.restored.append('random generators')
        self._at_epoch_start = capture()

    def before_train_epoch(self) -> None:
        if self.saved and self.run.repeats_epoch_start:
            restore(self.saved)

    def before_train_iter(self) -> None:
        # cuDNN's RNN dropout has a generator that cannot be saved. Setting torch's reseeds it.
        if torch.backends.cudnn.deterministic:
            restore(capture())

    def after_train_epoch(self) -> None:
        if self.run.has_epochs:
            self._at_epoch_start = capture()

    def before_val(self) -> None:
        self._before_validation = capture()
        if self.saved and self.run.repeats_epoch_start:  # it is the one that the checkpoint missed
            restore(self.saved)
        reseed(self.run.progress.iteration)

    def after_val(self) -> None:
        if self._before_validation is not None:
            restore(self._before_validation)
        self._before_validation = None


class HookState(RunPart):
    """Saves each hook that has `state_dict` and `load_state_dict`."""

    name = 'hooks'

    def hooks(self) -> dict[str, Any]:
        """The key is the class and a count within it, so that other hooks may come and go."""
        found, counts = {}, Counter[str]()
        for hook in filter(declared.declares_state, self.runner.hooks):
            kind = type(hook).__name__
            found[f'{kind}.{counts[kind]}'] = hook
            counts[kind] += 1
        return found

    def _is_behind(self, hook: Hook) -> bool:
        """Has the hook yet to see the event in which CheckpointHook is saving?"""
        order, savers = self.runner.hooks.index, checkpoint_hooks(self.runner)
        if not (self.run.progress.events and savers) or order(hook) <= order(savers[0]):
            return False
        event = self.run.progress.events[0]
        return getattr(getattr(hook, event), '__func__', None) is not getattr(Hook, event)

    def state_dict(self) -> dict[str, Any]:
        return {
            key: declared.snapshot(hook) | dict(is_behind=self._is_behind(hook))
            for key, hook in self.hooks().items()
        }

    def before_train(self) -> None:
        if self.run.resume is None:
            loader = self.runner.train_dataloader
            parts = [getattr(loader, key, None) for key in ('dataset', 'sampler', 'batch_sampler')]
            for owner in (*self.runner.hooks, *parts, getattr(parts[-1], 'sampler', None)):
                declared.require_plain_state(owner)
            return
        report = self.run.report
        # On another number of ranks, rank 0's state is a better guess than a fresh one.
        states = self.saved or self.run.resume.of_rank_0(self.name)
        for key, hook in self.hooks().items():
            saved, kind = states.get(key, {}), type(hook).__name__
            if problem := declared.restore(hook, saved):
                report.inexact(problem)
                continue
            report.restored.append(kind)
            if saved['is_behind']:
                report.inexact(
                    f'{kind} acts after the hook that saved, so its state is one step old. '
                    'Give it a higher priority'
                )


class RepeatedEpochStart(RunPart):
    """After a resume in mid-epoch, hooks see `before_train_epoch` again. That must not count twice.

    The groups' values, such as an lr that a hook cuts, and the declared state are restored.
    """

    def before_train(self) -> None:
        if self.run.repeats_epoch_start:
            groups = (g for c in controllers(self.runner).values() for g in c.groups())
            self._values = [(group, dict(group)) for group in groups]
            hooks = self.run.part(HookState)
            restored = [
                h for key, h in hooks.hooks().items() if 'state' in hooks.saved.get(key, {})
            ]
            self._states = [(hook, declared.snapshot(hook)) for hook in restored]

    def before_train_epoch(self) -> None:
        if self.run.repeats_epoch_start:
            for group, values in self._values:
                group.update(values)
            for hook, state in self._states:
                declared.restore(hook, state)
            self._values, self._states = [], []
