"""Writes the report of a resume, after all other parts have added their lines."""

from mmengine.runner import Runner

from .handover import controllers
from .part import RunPart
from .run import Resume


def _highest_lr(runner: Runner) -> float:
    groups = (group for c in controllers(runner).values() for group in c.optimizer.param_groups)
    return max((float(group.get('lr') or 0) for group in groups), default=0)


class Reporting(RunPart):
    """It waits for the first iteration, so that the lr which it states is the one that is used."""

    _resume: Resume | None = None

    def before_train(self) -> None:
        self._resume = self.run.resume

    def before_train_iter(self) -> None:
        resume, runner, self._resume = self._resume, self.runner, None
        if resume is None:
            return
        report, lr = resume.report, _highest_lr(runner)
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

    after_train_epoch = after_train = before_train_iter  # no iteration may be left
