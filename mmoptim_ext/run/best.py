"""Updates the saved paths of the best and the last checkpoint, after a move or a branch."""

import functools
import os
import shutil
from pathlib import Path

from mmengine.dist import is_main_process
from mmengine.hooks import CheckpointHook

from ..checkpoints.files import write_atomically
from ..checkpoints.folder import Header
from ..checkpoints.foresight import checkpoint_hooks
from ..checkpoints.stores import is_local
from . import ranks
from .part import RunPart
from .work_dir import WorkDir


class BestFiles(RunPart):
    """Points CheckpointHook to this run's folder, so that a branch leaves its parent's alone."""

    def before_train(self) -> None:
        if self.run.resume:
            for hook in checkpoint_hooks(self.runner):
                self._adopt(hook)

    def _adopt(self, hook: CheckpointHook) -> None:
        hub, join = self.runner.message_hub, hook.file_backend.join_path
        if last := hub.get_info('last_ckpt'):
            last = join(hook.out_dir, *Path(last).parts[-len(Path(hook.filename_tmpl).parts) :])
            hook.last_ckpt = last if ranks.from_main(hook.file_backend.exists(last)) else None
        # With several metrics, the hook keeps the paths in a dict and the hub's keys get a suffix.
        several = getattr(hook, 'best_ckpt_path_dict', {})
        slots = [(several, key, f'_{key}') for key in several]
        for paths, key, suffix in slots or [(vars(hook), 'best_ckpt_path', '')]:
            if not (saved := paths.get(key)):
                continue
            paths[key] = own = join(hook.out_dir, os.path.basename(saved))
            hub.update_info(f'best_ckpt{suffix}', own)
            can_copy = is_main_process() and is_local(hook)
            if ranks.from_main(can_copy and not self._fetch(saved, own)):
                hub.pop_info(f'best_score{suffix}')
                self.run.report.facts.append(
                    f'the best checkpoint so far, {saved}, is gone, so this run keeps its own '
                    'best from now on'
                )

    def _fetch(self, saved: str, own: str) -> bool:
        """Copy the parent's best file. It may have moved, or another run may use its name."""
        work_dir, name = self.run.part(WorkDir), os.path.basename(saved)
        if os.path.exists(own):
            return True
        start = Header.read(Path(work_dir.resume_target)) if work_dir.resume_target else None
        beside = [folder / name for folder in start.path.parents[:2]] if start else []
        for best in filter(None, map(Header.read, filter(Path.is_file, [*beside, Path(saved)]))):
            if start is None or start.follows(best, same_folder=True):
                with open(best.path, 'rb') as source:
                    write_atomically(Path(own), functools.partial(shutil.copyfileobj, source))
                work_dir.add(own, best.stamp)
                self.run.report.facts.append(
                    f'the best checkpoint so far is copied from {best.path}'
                )
                return True
        return False
