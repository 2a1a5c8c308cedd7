"""Mixed precision on whatever device the parameters are on."""

import inspect
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import torch
from mmengine.device import get_device
from mmengine.optim import OptimWrapper
from mmengine.registry import OPTIM_WRAPPERS

from ..checks import ConfigError, flag, number, read_numbers, refuse_unknown
from ..compat.fsdp import is_flat_view
from ..compat.wrappers import SCALER_PROGRESS
from ..grouping.groups import params_of
from ..logs import warn
from ..registry import register

_DTYPES = {name: getattr(torch, name) for name in ('bfloat16', 'float16', 'float32', 'float64')}


@register(OPTIM_WRAPPERS)
class AutocastOptimWrapper(OptimWrapper):
    """Run the forward pass under autocast and scale the loss, on a CPU or an accelerator.

    It takes the arguments of MMEngine's `AmpOptimWrapper`, and resumes its checkpoints.

    Args:
        loss_scale: `'dynamic'`, a number for a static scale, a dict of `GradScaler` arguments,
            or None for no scaling. An update whose scaled gradients overflow is skipped.
            With bfloat16 weights nothing is scaled.
        dtype: `'bfloat16'` or `'float16'`. The default is bfloat16 on a CPU and for bfloat16
            weights, else float16.
        use_fsdp: Check for overflow across ranks. Turned on when the parameters are FSDP's.
        **kwargs: `optimizer`, `accumulative_counts` and `clip_grad`, as for `OptimWrapper`.
    """

    leaves_gradients_alone = True

    def __init__(
        self,
        loss_scale: str | float | Mapping[str, Any] | None = 'dynamic',
        dtype: str | torch.dtype | None = None,
        use_fsdp: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        params = params_of(self.optimizer.param_groups)
        self.use_fsdp = flag('use_fsdp', use_fsdp) or any(map(is_flat_view, params))
        # If compiled code looked this up in the groups, it would compile again for each new lr.
        self._first_param = params[0] if params else None
        dtypes = {param.dtype for param in params}
        default = torch.bfloat16 if torch.bfloat16 in dtypes else None
        self.cast_dtype = read_dtype('dtype', dtype) or default
        self._casts = _can_autocast(self._device_type(), self.cast_dtype)

        arguments, self._static_scale = _read_loss_scale(loss_scale)
        if torch.bfloat16 in dtypes and arguments.get('enabled', True):
            # CUDA's scaler refuses bfloat16 gradients, and only float16 activations need it.
            if self.cast_dtype != torch.float16:
                arguments = arguments | {'enabled': False}
            elif self._device_type() != 'cpu':
                raise ConfigError(
                    "loss_scale cannot be used with bfloat16 weights. Use dtype='bfloat16', which "
                    'needs no scaling, or keep the weights in float32.'
                )
        self.loss_scaler = _build_scaler(self._device_type(), arguments, self.use_fsdp)
        if self.loss_scaler.is_enabled() and torch.float16 in dtypes:
            raise ConfigError(
                'loss_scale cannot be used with float16 weights: their gradients would underflow '
                'again when unscaled. Keep the weights in float32, or set loss_scale=None.'
            )

    def _device_type(self) -> str:
        param = self._first_param
        # FSDP may keep the parameters on the CPU and compute elsewhere.
        if param is None or param.is_meta or (self.use_fsdp and param.is_cpu):
            return get_device()
        return param.device.type

    @contextmanager
    def optim_context(self, model: torch.nn.Module) -> Iterator[None]:
        dtype = self.cast_dtype if self._casts else None
        autocast = torch.autocast(self._device_type(), dtype, enabled=self._casts)
        with super().optim_context(model), autocast:
            yield

    def backward(self, loss: torch.Tensor, **kwargs: Any) -> None:
        super().backward(self.loss_scaler.scale(loss), **kwargs)

    def step(self, **kwargs: Any) -> None:
        # GradScaler refuses an update with no gradients, as when all tensors are still frozen.
        # Under FSDP it must run anyway: other ranks may have gradients, and wait for this one.
        params = params_of(self.optimizer.param_groups)
        if not self.use_fsdp and all(param.grad is None for param in params):
            self.optimizer.step(**kwargs)
            return
        if self.clip_grad_kwargs:
            self.loss_scaler.unscale_(self.optimizer)
            self._clip_grad()
        self.loss_scaler.step(self.optimizer, **kwargs)
        self.loss_scaler.update(self._static_scale)

    def state_dict(self) -> dict:
        state_dict = super().state_dict()
        if self.loss_scaler.is_enabled():
            state_dict['loss_scaler'] = self.loss_scaler.state_dict()
        return state_dict

    def load_state_dict(self, state_dict: dict) -> None:
        state_dict = dict(state_dict)
        saved = state_dict.pop('loss_scaler', None)
        super().load_state_dict(state_dict)
        if saved and self._static_scale is None and self.loss_scaler.is_enabled():
            # The scale comes from the checkpoint. How it grows and shrinks comes from the config.
            progress = {key: saved[key] for key in SCALER_PROGRESS}
            self.loss_scaler.load_state_dict(self.loss_scaler.state_dict() | progress)


def read_dtype(key: str, dtype: Any) -> torch.dtype | None:
    if dtype is None:
        return None
    name = str(dtype).removeprefix('torch.')
    refuse_unknown(key, [name], _DTYPES)
    return _DTYPES[name]


def _can_autocast(device_type: str, dtype: torch.dtype | None) -> bool:
    """Try `dtype` on a product, since newer versions of torch only warn when they ignore it."""
    if device_type != 'cpu' or dtype is None:
        return True
    square = torch.ones(1, 1, dtype=torch.float32, device='cpu')
    result = square.dtype
    with warnings.catch_warnings(), suppress(RuntimeError):
        warnings.simplefilter('ignore')
        with torch.autocast('cpu', dtype):
            result = torch.mm(square, square).dtype
    if dtype in (torch.float32, torch.float64):
        if result != dtype:
            warn(f'A CPU cannot autocast to {dtype}; the model runs in its own precision.')
        return False
    if result != dtype:
        raise ConfigError(
            f"torch {torch.__version__} cannot autocast to {dtype} on a CPU. Use dtype='bfloat16'."
        )
    return True


def _read_loss_scale(loss_scale: Any) -> tuple[dict[str, Any], float | None]:
    """Return the arguments of the scaler, and the scale if it is static."""
    loss_scale = read_numbers(loss_scale)
    if loss_scale is None:
        return {'enabled': False}, None
    if isinstance(loss_scale, dict):
        return loss_scale, None
    if loss_scale == 'dynamic':
        return {}, None
    if isinstance(loss_scale, str):
        raise ConfigError(
            f"loss_scale must be 'dynamic', a number, a dict or None, not {loss_scale!r}."
        )
    scale = number('loss_scale', loss_scale, positive=True)
    return {'init_scale': scale}, scale


def _build_scaler(device_type: str, arguments: dict[str, Any], sharded: bool) -> Any:
    scaler_type: Any = getattr(torch.amp, 'GradScaler', torch.cuda.amp.GradScaler)
    if sharded:
        from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler

        scaler_type = ShardedGradScaler
    accepted = inspect.signature(scaler_type).parameters
    refuse_unknown('loss_scale key', arguments, accepted)
    if 'device' in accepted:
        arguments = {'device': device_type} | arguments
    elif device_type != 'cuda' and arguments.get('enabled', True):
        warn(
            f'torch {torch.__version__} scales losses on CUDA only, so this run is unscaled. '
            'bfloat16 has the range of float32 and needs no scaling.'
        )
        arguments = arguments | {'enabled': False}
    try:
        return scaler_type(**arguments)
    except AssertionError as error:  # how torch reports a factor that is out of range
        raise ConfigError(f'loss_scale: {error}') from None
