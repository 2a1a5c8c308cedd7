"""Decides the groups' lr, and all else that is scheduled, when a run starts or resumes."""

import weakref
from collections.abc import Callable
from typing import Any

from mmengine.optim.scheduler import ReduceOnPlateauParamScheduler
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from ..checks import ConfigError
from ..compat.schedulers import ParamScheduler, after_construction
from ..logs import log
from ..update.controller import Controller
from ..update.part import Part
from .mistakes import find_mistakes, idles_at_zero
from .windows import is_ours, resolve_overlaps

#: Each group keeps, under this key, the step and the lr at which its cool-down started. There the
#: record follows the tensors' names on a resume, and outlives `--new-schedule`.
ORIGIN = 'lr_origin'
# Schedulers whose optimizer has no controller yet, by id.
_waiting: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def _register(scheduler: Any) -> None:
    if controller := Controller.find(scheduler.optimizer):
        controller.register_schedulers(scheduler, complete=False)
        _waiting.pop(id(scheduler), None)
    else:
        _waiting[id(scheduler)] = scheduler


# One of MMEngine's may be built before anything of ours. The plateau ones skip their base class.
after_construction(ParamScheduler, _register)
after_construction(ReduceOnPlateauParamScheduler, _register)


class Schedules(Part):
    """Checks the schedulers, and sets the values of the first iteration. See `Schedules.of`.

    Runners build and load in different orders, so nothing is final before `on_start`.

    Attributes:
        replay: Steps an edited schedule up to the present, once; see `Replay`.
    """

    name = 'schedules'
    replay: Callable[[], None] | None = None

    def __init__(self) -> None:
        self._loaded: list[tuple[float, dict | None]] = []  # each group's lr and origin

    @classmethod
    def of(cls, controller: Controller) -> 'Schedules':
        part = controller.parts.get(cls.name)
        return part if isinstance(part, cls) else controller.add(cls())

    def on_attach(self) -> None:
        after_construction(LRScheduler, _register)
        after_construction(ReduceLROnPlateau, _register)
        for scheduler in list(_waiting.values()):
            _register(scheduler)

    def after_load(self) -> None:
        if any(getattr(s, 'from_present', False) for s in self.controller.schedulers()):
            self._loaded = [(g['lr'], g.get(ORIGIN)) for g in self.controller.groups()]

    def on_start(self) -> None:
        controller, schedulers = self.controller, self.controller.schedulers()
        conflicts = resolve_overlaps(schedulers, controller.clock)
        if mistake := next(find_mistakes(controller), next(iter(conflicts), None)):
            raise ConfigError(mistake)
        ours = sorted(filter(is_ours, schedulers), key=lambda s: s.window())
        for scheduler in ours:
            scheduler.start()
        if self.replay:
            self.replay()
        for scheduler in ours:
            if scheduler.from_present and self._loaded:
                self._cool_down_from_checkpoint(scheduler)
        self._loaded, self.replay = [], None
        if mistake := idles_at_zero(controller):
            raise ConfigError(mistake)

    def _cool_down_from_checkpoint(self, scheduler: Any) -> None:
        """Start from the checkpoint's lr, whatever an edited earlier schedule has made of it."""
        if not scheduler.has_loaded_state:  # the saved run had a shorter list of schedulers
            scheduler.catch_up()
        if scheduler.position < 0 and scheduler.predecessors:
            return
        loaded = dict(zip(map(id, self.controller.groups()), self._loaded))
        groups = scheduler.own_groups().values()
        for group in groups:
            group['lr'], group[ORIGIN] = loaded.get(id(group), (group['lr'], None))
        if any(map(scheduler.lacks_origin, groups)):
            log(
                f'{type(scheduler).__name__} starts from the lr in the checkpoint at step '
                f'{scheduler.begin + scheduler.position}, and ends at step {scheduler.end}.'
            )
        scheduler.apply(overwrite='none')
