"""Decides the groups' lr, and all else that is scheduled, when a run starts or resumes."""

from collections.abc import Callable
from typing import Any

from ..checks import ConfigError
from ..compat.schedulers import has_stock_scheduler
from ..logs import log
from ..update.controller import Controller
from ..update.part import Part
from .mistakes import LIFTS_ZERO, REGISTER, find_mistakes, idles_at_zero
from .windows import is_ours, resolve_overlaps

#: Each group keeps, under this key, the step and the lr at which its cool-down started. There the
#: record follows the tensors' names on a resume, and outlives `--new-schedule`.
ORIGIN = 'lr_origin'


class Schedules(Part):
    """The one owner of the values that the first iteration uses. Get it with `Schedules.of`.

    Runners build and load in different orders, so nothing is final before `on_start`.

    Attributes:
        refit: Applies the config's edits to the checkpoint's values; see `GroupValues`.
        replay: Steps an edited schedule up to the present, once; see `Replay`.
    """

    name = 'schedules'
    refit: Callable[[], None] | None = None
    replay: Callable[[], None] | None = None

    def __init__(self) -> None:
        self._loaded: list[tuple[float, dict | None]] = []

    @classmethod
    def of(cls, controller: Controller) -> 'Schedules':
        part = controller.parts.get(cls.name)
        return part if isinstance(part, cls) else controller.add(cls())

    def has_unregistered(self) -> bool:
        """Is there one of MMEngine's schedulers that nobody has told the controller of?"""
        controller = self.controller
        targets = controller.optimizer, controller.wrapper
        return not controller.knows_all_schedulers and any(map(has_stock_scheduler, targets))

    def after_load(self) -> None:
        if any(getattr(s, 'from_present', False) for s in self.controller.schedulers()):
            self._loaded = [(g['lr'], g.get(ORIGIN)) for g in self.controller.groups()]

    def on_start(self) -> None:
        controller, schedulers = self.controller, self.controller.schedulers()
        conflicts = resolve_overlaps(schedulers, controller.clock)
        if mistake := next(find_mistakes(controller), next(iter(conflicts), None)):
            raise ConfigError(mistake)
        ours = sorted(filter(is_ours, schedulers), key=lambda s: s.window())
        if self.refit:
            self.refit()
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

    def before_update(self) -> None:
        """A scheduler that is not registered can be neither checked nor stopped in advance."""
        if self.has_unregistered():
            for scheduler in self.controller.schedulers():
                if scheduler.from_present and 0 <= scheduler.position < scheduler.span:
                    scheduler.apply(overwrite='all')
            if any(g.get('lr_scale') == 0 and g['lr'] for g in self.controller.groups()):
                raise ConfigError(f'{LIFTS_ZERO} If your own code raises that lr, {REGISTER}')
