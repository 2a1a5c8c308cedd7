"""What a schedule with `from_present=True` needs in order to start without a jump."""

from typing import Any

from ..logs import log
from ..update.part import Part

#: Each group keeps, under this key, the step and the lr at which its cool-down started. There the
#: record follows the tensors' names on a resume, and outlives `--new-schedule`.
ORIGIN = 'lr_origin'


class CoolDowns(Part):
    """Gives a cool-down the checkpoint's lr, after other schedulers have loaded and replayed."""

    name = 'cool_downs'

    def __init__(self) -> None:
        self._loaded: list[tuple[float, dict | None]] = []

    def after_load(self) -> None:
        self._loaded = [(group['lr'], group.get(ORIGIN)) for group in self.controller.groups()]

    def on_start(self) -> None:
        loaded, self._loaded = self._loaded, []
        if not loaded:
            return
        by_group = {id(group): values for group, values in zip(self.controller.groups(), loaded)}
        cool_downs = [s for s in self.controller.schedulers() if getattr(s, 'from_present', False)]
        for scheduler in sorted(cool_downs, key=lambda s: s.window()):
            if not scheduler.has_loaded_state:  # the saved run had a shorter list of schedulers
                scheduler.catch_up()
            if scheduler.is_in_charge():
                self._continue_from(scheduler, by_group)

    def _continue_from(self, scheduler: Any, loaded: dict[int, tuple[float, dict | None]]) -> None:
        is_new = False
        for group in scheduler.own_groups().values():
            group['lr'], origin = loaded.get(id(group), (group['lr'], None))
            group[ORIGIN] = origin
            is_new |= scheduler.lacks_origin(group)
        scheduler.apply(overwrite='none')
        if is_new:
            log(
                f'{type(scheduler).__name__} starts from the lr in the checkpoint at step '
                f'{scheduler.begin + scheduler.position}, and ends at step {scheduler.end}.'
            )
