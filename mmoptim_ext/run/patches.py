"""What is replaced in MMEngine while a run is being set up, from the hook's construction on.

No hook is called early enough: a runner opens its data, and may load, before `before_run`.
"""

import contextlib
import functools
import os
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import urlparse

import torch
from mmengine.config import Config
from mmengine.dist import is_main_process
from mmengine.runner import FlexibleRunner, Runner
from mmengine.runner.checkpoint import CheckpointLoader

from ..checkpoints.unpickling import load_checkpoint
from ..compat.runners import (
    calling_runner,
    is_sharding,
    registered_loader,
    replaced,
    resume_call,
)

if TYPE_CHECKING:
    from .launch import Launch

_PREFIXES = ('', 'http://', 'https://')


class SharedPatch:
    """Is global to the process, and stays in place while any launch needs it."""

    def __init__(self, apply: Callable[[contextlib.ExitStack], None]) -> None:
        self.apply, self.undo = apply, contextlib.ExitStack()
        self.users: list[Launch] = []

    def install(self, launch: 'Launch') -> None:
        if not self.users:
            self.apply(self.undo)
        if launch not in self.users:
            self.users.append(launch)

    def remove(self, launch: 'Launch') -> None:
        if launch in self.users:
            self.users.remove(launch)
            if not self.users:
                self.undo.close()


@SharedPatch
def loaders(undo: contextlib.ExitStack) -> None:
    for prefix in _PREFIXES:
        undo.callback(CheckpointLoader.register_scheme, prefix, registered_loader(prefix), True)
    CheckpointLoader.register_scheme(_PREFIXES, load_from_restricted, force=True)


@SharedPatch
def runner_methods(undo: contextlib.ExitStack) -> None:
    for kind in (Runner, FlexibleRunner):
        for name in ('build_train_loop', 'load_or_resume'):
            undo.enter_context(replaced(kind, name, _through_launch(getattr(kind, name))))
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


def _through_launch(stock: Callable) -> Callable:
    """Send a runner's method to the `Launch` method of the same name, if the runner has one."""

    @functools.wraps(stock)
    def method(runner: Runner, *args: Any, **kwargs: Any) -> Any:
        call = functools.partial(stock, runner, *args, **kwargs)
        launch = launch_of(runner)
        return getattr(launch, stock.__name__)(runner, call) if launch else call()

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


def _download(url: str) -> str:
    """Fetch into the folder that MMEngine's own loader uses."""
    path = os.path.join(torch.hub.get_dir(), 'checkpoints', os.path.basename(urlparse(url).path))
    if not os.path.exists(path):
        os.makedirs(os.path.dirname(path), exist_ok=True)
        torch.hub.download_url_to_file(url, path, progress=False)  # atomic, so ranks may race
    return path


def load_from_restricted(filename: str, map_location: Any = None) -> Any:
    """Trust as the hook of the runner that is loading does; with no such hook, as the newest."""
    filename, runner = str(filename), calling_runner()
    path = _download(filename) if filename.startswith(('http://', 'https://')) else filename
    launch = launch_of(runner)
    # A Runner would put the state of all ranks on each device. Sharding copies out one's share.
    is_zero = runner is not None and 'ZeroSharded' in str(runner.cfg.get('optim_wrapper'))
    if launch is not None:
        launch.last_path = filename
        map_location = 'cpu' if is_zero or resume_call(runner) else map_location
    mmap = (is_sharding(runner) or (is_zero and not is_main_process())) and zipfile.is_zipfile(path)
    trust = (launch or loaders.users[-1]).hook.trust
    return load_checkpoint(path, map_location, trust=trust, mmap=mmap)
