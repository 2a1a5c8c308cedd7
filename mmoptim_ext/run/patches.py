"""What is replaced in MMEngine while a run is being set up, from the hook's construction on.

No hook is called early enough: a runner opens its data, and may load, before `before_run`.
"""

import contextlib
import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mmengine.config import Config
from mmengine.dist import is_main_process
from mmengine.runner import FlexibleRunner, Runner
from mmengine.runner.checkpoint import CheckpointLoader

from ..compat.runners import replaced

if TYPE_CHECKING:
    from .launch import Launch

# Each of these methods of a runner is routed to the method of `Launch` with the same name.
_METHODS = 'build_train_loop', 'load_or_resume', 'load_checkpoint', 'resume'
_acting: list[tuple['Launch', Runner]] = []


class SharedPatch:
    """A patch that is global to the process, and stays while any launch needs it."""

    def __init__(self, apply: Callable[[contextlib.ExitStack], None]) -> None:
        self.apply, self.undo = apply, contextlib.ExitStack()
        self.users: list[Launch] = []

    def install(self, launch: 'Launch') -> None:
        if not self.users:
            self.apply(self.undo)
        self.users = [user for user in self.users if user is not launch] + [launch]

    def remove(self, launch: 'Launch') -> None:
        if launch in self.users:
            self.users.remove(launch)
            if not self.users:
                self.undo.close()


@SharedPatch
def loaders(undo: contextlib.ExitStack) -> None:
    def load(*args: Any, **kwargs: Any) -> Any:
        """Outside a runner's own methods, as for `init_cfg`, the latest hook says what to trust."""
        launch, runner = _acting[-1] if _acting else (loaders.users[-1], None)
        return launch.open(runner, *args, **kwargs)

    undo.enter_context(replaced(CheckpointLoader, 'load_checkpoint', load))


@SharedPatch
def runner_methods(undo: contextlib.ExitStack) -> None:
    for kind in (Runner, FlexibleRunner):
        for name in _METHODS:
            undo.enter_context(replaced(kind, name, _through_launch(getattr(kind, name), name)))
        undo.enter_context(replaced(kind, 'dump_config', _sparing_configs(kind.dump_config)))


def install(launch: 'Launch') -> None:
    loaders.install(launch)
    runner_methods.install(launch)


def remove(launch: 'Launch') -> None:
    loaders.remove(launch)
    runner_methods.remove(launch)


def launch_of(runner: Any) -> 'Launch | None':
    """Return the launch of the runner's first SafeResumeHook. Any further one does nothing."""
    launches = (vars(hook).get('resume_launch') for hook in getattr(runner, 'hooks', ()))
    return next(filter(None, launches), None)


def _through_launch(stock: Callable, name: str) -> Callable:
    """Send a runner's method to its `Launch`, if it has one."""

    @functools.wraps(stock)
    def method(runner: Runner, *args: Any, **kwargs: Any) -> Any:
        call = functools.partial(stock, runner, *args, **kwargs)
        if not (launch := launch_of(runner)):
            return call()
        _acting.append((launch, runner))
        try:
            return getattr(launch, name)(runner, call)
        finally:
            _acting.pop()

    return method


def _is_dump(path: Path, cfg: Config) -> bool:
    """Every dump names its work dir. `cfg.text` has the source of the config and of its bases."""
    text = path.read_text(errors='replace')
    is_source = text in cfg.text or path.resolve() == Path(cfg.filename).resolve()
    return 'work_dir' in text and not is_source


def _sparing_configs(dump_config: Callable) -> Callable:
    """A runner dumps its config into the work dir under the same name. Only a dump may be there."""

    def method(runner: Runner) -> None:
        cfg = runner.cfg
        path = Path(runner.work_dir, os.path.basename(cfg.filename or ''))
        if not path.is_file() or _is_dump(path, cfg):
            dump_config(runner)
        elif is_main_process():
            cfg.dump(os.path.join(runner.log_dir, path.name))

    return method
