"""The controller owns everything that this package attaches to an optimizer and its wrapper."""

import contextlib
import functools
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from mmengine.optim import BaseOptimWrapper, OptimWrapperDict
from torch import Tensor
from torch.optim import Optimizer

from ..checkpoints.version import KEY, new_record, read_record
from ..compat.wrappers import count_call, counts_its_calls, never_compiled
from ..grouping.groups import params_of
from ..kernels.master import unrounded_loading
from .clock import Clock
from .part import ORDER, Part

_Part = TypeVar('_Part', bound=Part)
_ATTRIBUTE = 'mmoptim_controller'


class Controller:
    """Calls its parts around each update, save and load. Get one with `Controller.of`.

    Args:
        optimizer: One that has no controller yet.

    Attributes:
        wrapper: None for a bare optimizer.
        parts: By name, in the order of `ORDER`.
        kernel: A step to take in place of the optimizer's own.
        is_bare_step: True if a script called `optimizer.step` itself, so nothing has clipped.
        has_closure: True if `step` was given a closure, which has yet to make the gradients.
        skipping: A part sets this to leave out the rest of the present update. In `after_update`
            it says whether the optimizer has left the weights alone, for any reason.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer
        self.wrapper: BaseOptimWrapper | None = None
        self.clock = Clock()
        self.parts: dict[str, Part] = {}
        self.kernel: Callable[..., Any] | None = None
        self.skipping = self.is_bare_step = self.has_closure = False
        self._is_started = self._is_updating = self._knows_update_count = False
        self._left_out: Any = None
        self._schedulers: list[weakref.ref] = []
        self.knows_all_schedulers = False
        self._unclaimed: dict[str, dict] = {}  # loaded states of parts that are not there yet
        # The attribute that each override hides, or None if it hides a method of the class.
        self._on_wrapper: dict[str, Any] = {}
        self._on_optimizer: dict[str, Any] = {}
        self._handlers: dict[str, Callable] = {}
        if isinstance(optimizer, Optimizer):  # for DeepSpeed's own class, only the wrapper is ours
            vars(optimizer)[_ATTRIBUTE] = self
            self.override_optimizer('step', self._step)
            self.override_optimizer('state_dict', self._state_dict)
            self.override_optimizer('load_state_dict', self._load_state_dict)
            self.override_optimizer('add_param_group', self._add_param_group)

    @classmethod
    def of(cls, target: BaseOptimWrapper | Optimizer) -> 'Controller':
        """Return the controller of a wrapper or an optimizer, and attach one if there is none.

        An `OptimWrapperDict` has one for each optimizer, and gives them as `Controllers`.
        """
        if isinstance(target, OptimWrapperDict):
            return Controllers({name: cls.of(member) for name, member in target.items()})  # type: ignore[return-value]
        controller = cls.find(target)
        if not isinstance(target, BaseOptimWrapper):
            return controller or cls(target)
        if controller is None:
            controller = cls.of(target.optimizer)
            _restore(controller.wrapper, controller._on_wrapper)  # the optimizer has a new wrapper
            controller.wrapper = target
            controller.override_wrapper(_ATTRIBUTE, controller)
            controller.override_wrapper('step', controller._wrapper_step)
            controller.override_wrapper('backward', controller._backward)
            for name in ('get_lr', 'optim_context', 'zero_grad'):
                if hasattr(target, name):
                    controller.override_wrapper(name, functools.partial(controller._pass_on, name))
        controller.clock.read_wrapper(target)
        return controller

    @staticmethod
    def find(target: BaseOptimWrapper | Optimizer) -> 'Controller | None':
        """Return the controller that is attached, if any."""
        return vars(target).get(_ATTRIBUTE)

    # Attaching

    def override_wrapper(self, name: str, value: Any) -> None:
        self._on_wrapper.setdefault(name, vars(self.wrapper).get(name))
        vars(self.wrapper)[name] = value

    def override_optimizer(self, name: str, handler: Callable) -> None:
        """Send a method's calls to `handler`. It stays a bound method, which schedulers need."""
        optimizer, current = self.optimizer, getattr(self.optimizer, name)
        self._on_optimizer.setdefault(name, vars(optimizer).get(name))
        self._handlers[name] = handler

        @functools.wraps(getattr(current, '__func__', current))  # GradScaler reads the signature
        def method(_: Optimizer, *args: Any, **kwargs: Any) -> Any:
            return handler(*args, **kwargs)

        vars(optimizer)[name] = types.MethodType(method, optimizer)

    def _original(self, target: Any, name: str) -> Callable:
        hidden = self._on_optimizer if target is self.optimizer else self._on_wrapper
        return hidden[name] or functools.partial(getattr(type(target), name), target)

    def detach(self) -> None:
        """Leave the optimizer and the wrapper as they were found."""
        for part in list(self.parts.values()):
            self.remove(part)
        vars(self.optimizer).pop(_ATTRIBUTE, None)
        _restore(self.optimizer, self._on_optimizer)
        _restore(self.wrapper, self._on_wrapper)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | dict(_schedulers=[], knows_all_schedulers=False, _on_optimizer={})

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Put the optimizer's overrides back, as torch leaves them out of a copy."""
        vars(self).update(state, _is_started=False)
        vars(self.optimizer)[_ATTRIBUTE] = self
        for name, handler in self._handlers.items():
            self.override_optimizer(name, handler)

    # Parts and schedulers

    def add(self, part: _Part) -> _Part:
        """Add a part, replacing any of the same name. It gets state that was loaded earlier."""
        if part.name in self.parts:
            self.remove(self.parts[part.name])
        part.controller = self
        parts = self.parts | {part.name: part}
        names = sorted(parts, key=lambda name: ORDER.index(name if name in ORDER else '*'))
        self.parts = {name: parts[name] for name in names}
        part.on_attach()
        if part.name in self._unclaimed:
            part.load_state_dict(self._unclaimed.pop(part.name))
        self.restart()
        return part

    def remove(self, part: Part) -> None:
        self.parts = {name: other for name, other in self.parts.items() if other is not part}
        part.controller = self
        part.on_detach()

    def _each_part(self) -> Iterator[Part]:
        for part in self.parts.values():
            part.controller = self  # one part may serve several optimizers, one at a time
            yield part

    def _tell(self, event: str, *args: Any) -> None:
        for part in self._each_part():
            getattr(part, event)(*args)

    def params(self) -> list[Tensor]:
        return params_of(self.optimizer.param_groups)

    def groups(self) -> list[dict[str, Any]]:
        """Return the groups, with the wrapper's base-lr group if it has one."""
        return (self.wrapper or self.optimizer).param_groups

    def register_schedulers(self, *schedulers: Any, complete: bool = True) -> None:
        """Make schedulers known, by weak references. `complete` says that there are no others.

        Ours register themselves, and `SafeResumeHook` registers the Runner's.
        """
        known = self.schedulers()
        self._schedulers += [weakref.ref(s) for s in schedulers if s not in known]
        self.knows_all_schedulers |= complete
        self.restart()

    def schedulers(self) -> list[Any]:
        return [scheduler for ref in self._schedulers if (scheduler := ref()) is not None]

    def restart(self) -> None:
        """Have `on_start` called again before the next iteration."""
        self._is_started = False

    def start(self) -> None:
        """Call `on_start` if it is due.

        Runners and scripts build and load in different orders. They have all finished by the first
        `get_lr`, `optim_context`, `backward` or `step`.
        """
        if self._is_started:
            return
        self._is_started = True
        clock = self.clock
        if self.wrapper is not None:
            clock.read_wrapper(self.wrapper)
            if clock.max_iters is None:
                clock.read_message_hub()
        if not self._knows_update_count:  # none was saved, but the Runner knows the iteration
            clock.update = max(clock.update, clock.iteration // clock.accumulation)
        self._knows_update_count = True
        self._tell('on_start')

    # An update. torch.compile skips it, as it would compile again for each new lr or count.
    # torch 2.1 would also set `capturable` on an optimizer that it has traced.

    @never_compiled
    def _pass_on(self, name: str, *args: Any, **kwargs: Any) -> Any:
        if name != 'zero_grad':  # a script may call that while it is still setting up
            self.start()
        return self._original(self.wrapper, name)(*args, **kwargs)

    @never_compiled
    def _backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> Any:
        self.start()
        self.clock.iteration += 1
        self._tell('before_backward', loss)
        result = self._original(self.wrapper, 'backward')(loss, *args, **kwargs)
        self._tell('after_backward')
        return result

    @counts_its_calls
    @never_compiled
    def _wrapper_step(self, *args: Any, **kwargs: Any) -> Any:
        self.is_bare_step = False
        return self._update(self._original(self.wrapper, 'step'), args, kwargs)

    def _update(self, step: Callable, args: tuple, kwargs: dict) -> Any:
        """One update, in order. A wrapper's `step` unscales, clips, and then calls `_step`."""
        self.start()
        args, kwargs = self._watch_closure(args, kwargs)
        self._is_updating, self.skipping, self._left_out = True, False, True
        try:
            self._tell('before_update')  # the guard takes the norm, unless clipping will
            result = None if self.skipping else step(*args, **kwargs)
        finally:
            self._is_updating = False
        self._tell('after_step')  # the host reads the norm, and learns of a skip
        self.skipping |= bool(self._left_out)
        self.clock.update += 1
        if self.wrapper is not None:
            count_call(self.wrapper)
        self._tell('after_update')  # the guard undoes a bad batch; hooks then move the EMA and lr
        return result

    @never_compiled
    def _step(self, *args: Any, **kwargs: Any) -> Any:
        if not self._is_updating:  # a script has called `optimizer.step` itself
            self.is_bare_step = True
            return self._update(self._step, args, kwargs)
        self._tell('before_step')  # the step is given the norm to clip and skip by
        # After an overflow, GradScaler leaves out this call, or tells a fused optimizer to skip.
        self._left_out = getattr(self.optimizer, 'found_inf', None)
        if self.skipping:
            return None
        if self.kernel is not None:
            return self.kernel(self.optimizer, *args, **kwargs)
        return self._original(self.optimizer, 'step')(*args, **kwargs)

    def _watch_closure(self, args: tuple, kwargs: dict) -> tuple[tuple, dict]:
        closure = args[0] if args else kwargs.get('closure')
        self.has_closure = callable(closure)

        def watched(*args: Any, **kwargs: Any) -> Any:
            loss = closure(*args, **kwargs)  # type: ignore[misc]
            self._tell('after_closure')
            return loss

        if not self.has_closure:
            return args, kwargs
        return ((watched, *args[1:]), kwargs) if args else (args, kwargs | {'closure': watched})

    def _add_param_group(self, param_group: dict[str, Any]) -> None:
        self._tell('on_new_group', param_group)
        self._original(self.optimizer, 'add_param_group')(param_group)
        self.restart()

    # Saving and loading

    def prepare_save(self) -> None:
        """Bring to rank 0 what it needs for a checkpoint. Every rank must call this."""
        self._tell('prepare_save')
        if hasattr(self.optimizer, 'consolidate_state_dict'):  # ZeRO, ours or torch's
            self.optimizer.consolidate_state_dict()

    def _state_dict(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        saved = self._original(self.optimizer, 'state_dict')(*args, **kwargs)
        self._tell('before_save', saved)
        states = {part.name: state for part in self._each_part() if (state := part.state_dict())}
        if states:
            saved[KEY] = new_record(states, updates=self.clock.update)
        return saved

    def _load_state_dict(self, state_dict: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        saved, record = dict(state_dict), read_record(state_dict)
        saved.pop(KEY, None)
        self._unclaimed = {k: v for k, v in record['parts'].items() if k not in self.parts}
        for part in self._each_part():
            part.load_state_dict(record['parts'].get(part.name, {}))
            part.before_load(saved)
        with unrounded_loading(self.optimizer) if self.kernel else contextlib.nullcontext():
            result = self._original(self.optimizer, 'load_state_dict')(saved, *args, **kwargs)
        self._knows_update_count = record.get('updates') is not None
        self.clock.update = record['updates'] if self._knows_update_count else _most_steps(saved)
        self._tell('after_load')
        self.restart()
        return result


class Controllers(dict[str, Controller]):
    """The controllers of several optimizers, by name."""

    def add(self, part: _Part) -> _Part:
        """Add one part to all. At each event, `part.controller` is the one that is calling."""
        for controller in self.values():
            controller.add(part)
        return part

    def remove(self, part: Part) -> None:
        for controller in self.values():
            controller.remove(part)

    def prepare_save(self) -> None:
        for controller in self.values():
            controller.prepare_save()

    def detach(self) -> None:
        for controller in self.values():
            controller.detach()


def _restore(target: object, hidden: dict[str, Any]) -> None:
    while hidden:
        name, value = hidden.popitem()
        if value is None:
            del vars(target)[name]
        else:
            vars(target)[name] = value


def _most_steps(saved: dict[str, Any]) -> int:
    """Estimate the number of updates, for a checkpoint that was written without us."""
    states = (state for state in saved.get('state', {}).values() if isinstance(state, dict))
    return int(max((float(state.get('step', 0)) for state in states), default=0))
