"""The children of a module, and a mark on its tensors. Read in torch 2.1 and 2.13."""

from torch import nn

#: Children that torch.compile, FSDP and activation checkpointing put around a module.
TRANSPARENT = ('_orig_mod', '_fsdp_wrapped_module', '_checkpoint_wrapped_module')
#: Mamba, flash-linear-attention and others set this on a parameter that must get no decay.
NO_DECAY_FLAG = '_no_weight_decay'


def registered_children(module: nn.Module) -> dict[str, nn.Module | None]:
    """`named_children()` would drop the second name of a child that is registered twice."""
    return getattr(module, '_modules', None) or dict(module.named_children())
