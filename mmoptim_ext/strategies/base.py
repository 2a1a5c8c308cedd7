"""What the sharding strategies share: one ordinary checkpoint file."""

import os
from collections.abc import Mapping
from typing import Any

from mmengine.dist import is_main_process
from mmengine.optim import BaseOptimWrapper
from torch import nn

from ..checks import ConfigError, walk_nested
from ..compat.strategies import DDPStrategy, SingleDeviceStrategy
from ..registry import class_name
from ..update.clipping import Clipping
from ..update.controller import Controller


class ShardingStrategy(DDPStrategy):
    """Writes and reads the file that `DDPStrategy` does, with the same callbacks.

    So a run resumes on any number of ranks, and under any other strategy. A subclass gathers and
    shards the weights, and adds a `WholeState` to the controller for the optimizer's state.
    """

    #: All ranks take part in a save, and a rank copies out only its own pieces of a loaded file.
    is_sharding = True
    #: The strategy to advise where the state cannot be gathered.
    alternative: str

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if not self.distributed:
            raise ConfigError(
                f'{type(self).__name__} needs a launcher, also for one rank: use '
                'tools/dist_train.sh, or torchrun with --launcher pytorch. To train unsharded, '
                'pass --cfg-options strategy=None.'
            )

    def prepare(self, model: nn.Module | dict, **kwargs: Any) -> Any:
        if hasattr(self, 'model'):  # a second call only returns the components
            return super().prepare(model, **kwargs)
        model = self.build_model(model)
        if obstacle := self._obstacle(model, kwargs.get('optim_wrapper') or {}):
            raise ConfigError(
                f'{type(self).__name__} cannot save this run: {obstacle}. Change that, or set '
                f'strategy.type={self.alternative}.'
            )
        super().prepare(model, **kwargs)
        self._start_engine()
        return super().prepare(model)

    def _obstacle(self, model: nn.Module, optim_wrapper: Mapping[str, Any]) -> str | None:
        """Say why this run's state cannot be gathered by tensor, if it cannot."""
        nodes = (node for _, node in walk_nested(optim_wrapper) if isinstance(node, Mapping))
        if any('8bit' in class_name(node.get('type', '')) for node in nodes):
            return 'an 8-bit optimizer rounds its state in other blocks than it does unsharded'
        return None

    def _start_engine(self) -> None:
        """The model, the optimizer and the schedulers have been built."""

    def _add_clipping(self, wrapper: BaseOptimWrapper, model: nn.Module) -> Clipping:
        """Under a constructor that is not ours, each rank would clip by its own norm."""
        controller = Controller.of(wrapper)
        found = controller.parts.get('clipping')
        return found if isinstance(found, Clipping) else controller.add(Clipping(model))

    def optim_state_dict(self) -> dict:
        return self.optim_wrapper.state_dict()

    def load_optim_state_dict(self, state_dict: dict) -> None:
        self.optim_wrapper.load_state_dict(state_dict)

    def save_checkpoint(self, filename: str, *, save_optimizer: bool = True, **kwargs: Any) -> None:
        if is_main_process():
            SingleDeviceStrategy.save_checkpoint(
                self, filename, save_optimizer=save_optimizer, **kwargs
            )
            return
        self.model_state_dict()  # the other ranks only send their shards
        if save_optimizer and hasattr(self, 'optim_wrapper'):
            self.optim_state_dict()

    def load_checkpoint(self, filename: str, **kwargs: Any) -> dict:
        if os.path.isdir(filename):
            raise ConfigError(
                f'{filename} is a folder, which only the strategy that wrote it reads.'
            )
        kwargs['map_location'] = 'cpu'  # only this rank's pieces go to its device
        return SingleDeviceStrategy.load_checkpoint(self, filename, **kwargs)
