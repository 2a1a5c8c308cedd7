"""The base class of the parts of a run."""

from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from mmengine.runner import Runner

if TYPE_CHECKING:
    from .run import Run


class RunPart:
    """One behaviour that lasts as long as a training run. Override the methods that you need.

    A part may also have a method for any event of MMEngine's hooks, such as `before_train` or
    `after_train_iter`. It takes no arguments, and is called after all hooks have seen the event.

    Attributes:
        name: Its key in a checkpoint. By default the class's name.
        run: The run, with its `progress`, and its `resume` if it has one.
        saved: What `state_dict` returned on this rank of the saved run, or else an empty dict.
            It is there until the first iteration.
    """

    name: str
    run: 'Run'
    runner: Runner
    saved: dict[str, Any]

    def __init_subclass__(cls) -> None:
        cls.name = vars(cls).get('name', cls.__name__)

    def attach(self, stack: ExitStack) -> None:
        """The run begins. Put on `stack` all that must be undone when it ends or fails."""

    def prepare_save(self) -> None:
        """All ranks are about to save, so they may communicate. Not called if one rank saves."""

    def state_dict(self) -> dict[str, Any]:
        """Return this rank's state, as plain data. It must not wait for other ranks."""
        return {}

    def before_save(self, checkpoint: dict[str, Any], record: dict[str, Any]) -> None:
        """On rank 0: edit the checkpoint, or the record that the run is about to put into it."""
