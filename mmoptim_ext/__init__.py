"""Parameter groups, schedules and optimizers for MMEngine. Importing registers their names."""

from . import registry
from .checkpoints.unpickling import load_checkpoint
from .checks import ConfigError
from .constructors.base import GroupedOptimWrapperConstructor
from .constructors.recipes import (
    CLIPOptimWrapperConstructor,
    DCNOptimWrapperConstructor,
    LayerDecayOptimWrapperConstructor,
    MAROptimWrapperConstructor,
    YOLOOptimWrapperConstructor,
)
from .constructors.without_runner import param_groups
from .ema.hook import FastEMAHook
from .grouping.effects import Effect, Rule
from .grouping.layers.maps import LayerMap
from .hooks.annealing import LrWdAnnealingHook
from .hooks.monitor import OptimMonitorHook
from .hooks.zero import ZeroCheckpointHook
from .optimizers.autocast import AutocastOptimWrapper
from .optimizers.lamb import FastLamb
from .optimizers.muon import FastMuon
from .optimizers.zero import ZeroShardedOptimizer
from .run.hook import SafeResumeHook
from .run.part import RunPart
from .schedulers.annealing import AnnealingWeightDecay, WarmupAnnealingLR
from .strategies.deepspeed import SafeDeepSpeedStrategy
from .strategies.fsdp import FSDP2Strategy, SafeFSDPStrategy
from .update.controller import Controller
from .update.kernel import speed_up
from .update.part import Part
from .version import __version__

__all__ = [
    'AnnealingWeightDecay',
    'AutocastOptimWrapper',
    'CLIPOptimWrapperConstructor',
    'ConfigError',
    'Controller',
    'DCNOptimWrapperConstructor',
    'Effect',
    'FSDP2Strategy',
    'FastEMAHook',
    'FastLamb',
    'FastMuon',
    'GroupedOptimWrapperConstructor',
    'LayerDecayOptimWrapperConstructor',
    'LayerMap',
    'LrWdAnnealingHook',
    'MAROptimWrapperConstructor',
    'OptimMonitorHook',
    'Part',
    'Rule',
    'RunPart',
    'SafeDeepSpeedStrategy',
    'SafeFSDPStrategy',
    'SafeResumeHook',
    'WarmupAnnealingLR',
    'YOLOOptimWrapperConstructor',
    'ZeroCheckpointHook',
    'ZeroShardedOptimizer',
    '__version__',
    'load_checkpoint',
    'param_groups',
    'registry',
    'speed_up',
]
