"""Writes the report of a resume, once all other parts have had their say."""

from mmengine.runner import Runner

from ..logs import warn
from .handover import controllers
from .part import RunPart


def _highest_lr(runner: Runner) -> float:
    groups = (group for c in controllers(runner).values() for group in c.groups())
    return max((float(group.get('lr') or 0) for group in groups), default=0)


class Reporting(RunPart):
    _is_written = False

    def before_train_epoch(self) -> None:
        resume, runner = self.run.resume, self.runner
        if resume is None or self._is_written:
            return
        self._is_written, report, lr = True, resume.report, _highest_lr(runner)
        if resume.lr is not None:
            report.facts.insert(0, f'lr {resume.lr:.4g} -> {lr:.4g} (the highest of any group)')
        report.facts += resume.changes
        if resume.world_size not in (0, runner.world_size):
            report.inexact(
                f'the saved run had {resume.world_size} ranks and this one has '
                f'{runner.world_size}, so dropout and augmentation will differ'
            )
        elif not self.run.has_own_state:
            whose = "only rank 0's" if resume.record.get('ranks') else 'no'
            report.inexact(
                f'the checkpoint has {whose} random state, so dropout and augmentation will differ'
            )
        report.write(f'Resumed from {resume.path or "the checkpoint"} at iteration {runner.iter}')
        if lr == 0 and runner.iter + 1 < runner.max_iters:
            warn(
                'The run goes on at lr 0. If you have made it longer, raise the `end` of its '
                'schedulers too.'
            )

    after_train = before_train_epoch  # a run that was finished starts no epoch
