"""What a part is, and the order in which parts act."""

from typing import TYPE_CHECKING, Any

from torch import Tensor

if TYPE_CHECKING:
    from .controller import Controller

#: At every event, parts are called in this order.
ORDER = (
    'kernel',  # update/kernel.py: our step for torch's optimizers
    'release',  # update/release.py: a released tensor joins the optimizer
    'names',  # saved_state/by_name.py: saved state follows tensor names
    'values',  # saved_state/group_values.py: a resume uses the config's edited values
    'schedules',  # schedulers/owner.py: decides the lr at a start or a resume
    'modes',  # update/modes.py: a schedule-free optimizer's train and eval modes
    'master_weights',  # optimizers/master_weights.py: half-precision weights follow float32
    'freezing',  # update/freezing.py: discards the gradients of held tensors
    'monitor',  # hooks/monitor.py: norms by layer
    '*',  # any part that is not listed, in the order of adding
    'clipping',  # update/clipping.py: takes the norm
    'guard',  # update/guard.py: skips a bad update
)


class Part:
    """One behaviour around an update or a resume. Override the methods that you need.

    Attributes:
        name: Its place in `ORDER`, and its key in a checkpoint. By default the class's name.
        controller: Set by `Controller.add`.
    """

    name: str
    controller: 'Controller'

    def __init_subclass__(cls) -> None:
        cls.name = vars(cls).get('name', cls.__name__)

    def on_attach(self) -> None:
        """The part has been added."""

    def on_detach(self) -> None:
        """The part has been removed."""

    def on_start(self) -> None:
        """The first iteration is next, or the first since a scheduler, group, load or new part."""

    def on_new_group(self, group: dict[str, Any]) -> None:
        """A script is about to add `group` to the optimizer."""

    def before_backward(self, loss: Tensor) -> None:
        """The wrapper is about to run the backward pass of `loss`."""

    def after_backward(self) -> None:
        """The wrapper has run the backward pass."""

    def before_update(self) -> None:
        """The gradients are complete, and neither unscaled nor clipped yet."""

    def before_step(self) -> None:
        """The gradients are unscaled and clipped, and the optimizer is about to step.

        A part with this method makes the host wait for the norm, and clip in a pass of its own.
        """

    def after_closure(self) -> None:
        """The optimizer has called the closure given to `step`, which made new gradients."""

    def after_step(self) -> None:
        """The step is launched or left out. Set `skipping` here if the device has skipped it."""

    def after_update(self) -> None:
        """The update is over and counted, even if skipped. The gradients may be unclipped."""

    def prepare_save(self) -> None:
        """A checkpoint is about to be written. Every rank is called, so it may gather shards."""

    def state_dict(self) -> dict[str, Any]:
        """Return plain data, which is saved with the optimizer's state."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take what `state_dict` returned, or nothing if the saved run lacked this part."""

    def before_save(self, saved: dict[str, Any]) -> None:
        """Edit the optimizer's own state on its way out."""

    def before_load(self, saved: dict[str, Any]) -> None:
        """Edit the optimizer's own state on its way in. Replace items, as they are the caller's."""

    def after_load(self) -> None:
        """The optimizer and the clock have their saved state."""
