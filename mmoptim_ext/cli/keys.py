"""Finds the keys of a config that nothing reads, or that hold the wrong kind of value."""

import re
from collections.abc import Collection, Iterator

from mmengine.config import Config

from ..checks import ConfigError, is_quoted_number, nearest, walk_nested
from ..compat.config_files import is_lazy_import

# Keys that runners read. A config may hold any other variable, so only a near miss is a mistake.
_RUNNER_KEYS = (
    *(f'{s}_{part}' for s in ('train', 'val', 'test') for part in ('dataloader', 'cfg')),
    *('val_evaluator', 'test_evaluator', 'optim_wrapper', 'param_scheduler', 'auto_scale_lr'),
    *('default_hooks', 'custom_hooks', 'custom_imports', 'default_scope', 'data_preprocessor'),
    *('load_from', 'work_dir', 'log_processor', 'visualizer', 'randomness', 'runner_type'),
    *('model_wrapper_cfg', 'find_unused_parameters', 'env_cfg', 'log_level', 'strategy'),
)
_READ_KEYS = (
    *(*_RUNNER_KEYS, 'model', 'resume', 'launcher', 'experiment_name', 'compile', 'sync_bn'),
    *('activation_checkpointing', 'efficient_conv_bn_eval', 'tta_model', 'tta_pipeline'),
)
#: Today's spelling of MMCV 1's keys, and of keys that are often put in the wrong place.
SPELLINGS = {
    **{key: f'optim_wrapper.{key}' for key in ('optimizer', 'paramwise_cfg', 'constructor')},
    **dict.fromkeys(('optimizer_config', 'grad_clip', 'clip_grad'), 'optim_wrapper.clip_grad'),
    **dict.fromkeys(
        ('cumulative_iters', 'accumulative_counts'), 'optim_wrapper.accumulative_counts'
    ),
    **dict.fromkeys(('lr_config', 'momentum_config'), 'param_scheduler'),
    **dict.fromkeys(('total_epochs', 'max_epochs'), 'train_cfg.max_epochs'),
    **dict.fromkeys(('total_iters', 'max_iters'), 'train_cfg.max_iters'),
    **dict(runner='train_cfg', workflow='train_cfg.val_interval', seed='randomness.seed'),
    **dict(checkpoint_config='default_hooks.checkpoint', log_config='default_hooks.logger'),
    **dict(data='train_dataloader', samples_per_gpu='train_dataloader.batch_size'),
    **dict(evaluation='val_evaluator', workers_per_gpu='train_dataloader.num_workers'),
    **dict(resume_from='--resume PATH, or resume=True with load_from', auto_resume='resume=True'),
    **dict(fp16="--amp, or optim_wrapper.type='AmpOptimWrapper'", dist_params='env_cfg.dist_cfg'),
}
# MMEngine fails on a quoted number under these keys, but sometimes only after the first epoch.
_COUNT = re.compile(
    r'((train|val)_dataloader|train_cfg|randomness|default_hooks\.\w+|optim_wrapper)\.(batch_size|'
    r'num_workers|max_epochs|max_iters|(val_)?interval|max_keep_ckpts|seed|accumulative_counts)'
)


def check_keys(cfg: Config) -> None:
    """Raise ConfigError for a key that cannot be what was meant."""
    wrapper = cfg.get('optim_wrapper') or {}
    if cfg.get('paramwise_cfg') and 'optimizer' in wrapper and 'paramwise_cfg' not in wrapper:
        raise ConfigError("Nothing reads a top-level 'paramwise_cfg'. Put it in optim_wrapper.")
    if cfg.get('lr_config') and not cfg.get('param_scheduler'):
        raise ConfigError("Nothing reads 'lr_config', which is MMCV 1's. Use param_scheduler.")
    for key in cfg:
        meant = nearest(key, _RUNNER_KEYS, cutoff=0.88)
        # `val_dataloader2` is a variable of the user's; `param_schedulers` is a slip.
        if meant and abs(len(key) - len(meant)) < 2 and (meant not in key or key == f'{meant}s'):
            raise ConfigError(
                f'Nothing reads the config key {key!r}. Did you mean {meant!r}? If it is a '
                'variable of your own, give it a name that is less alike.'
            )
    for path, value in walk_nested(cfg.to_dict()):
        if is_quoted_number(value) and _COUNT.fullmatch(path):
            raise ConfigError(f'{path} must be a number, not the text {value!r}. Drop the quotes.')
        if path in ('work_dir', 'load_from') and value and isinstance(value, int | float):
            raise ConfigError(f'{path} must be text, not the number {value!r}. Put it in quotes.')


def _is_variable(key: str, text: str, data: dict) -> bool:
    """Tell whether the config uses `key` after it last sets it, or holds its value elsewhere."""
    code = re.sub('#.*', '', text)
    assignment, use = rf'^{key}\s*=', rf'(?<![\w/\'"]){key}\b(?!\s*[=:])'
    mentions = re.findall(f'{assignment}|{use}', code, re.MULTILINE)
    if mentions and mentions[-1] == key:  # an assignment would end in `=`
        return True
    held = (repr(value) for _, value in walk_nested([data.get(name) for name in _READ_KEYS]))
    return data[key] is not True and repr(data[key]) in held


def unread_keys(cfg: Config, paths: Collection[str] = ()) -> Iterator[str]:
    """Yield a warning for each key that has no effect. `paths` are the keys of `--cfg-options`."""
    for path in paths:
        key, dot, rest = path.partition('.')
        if key not in _READ_KEYS:
            use = SPELLINGS.get(key, 'the key that it is copied to, if it is a variable')
            if use.endswith(f'.{key}'):  # `optimizer.lr` becomes `optim_wrapper.optimizer.lr`
                use += dot + rest
            yield f'MMEngine does not read --cfg-options {path}. Use {use}.'
    data, overridden = cfg.to_dict(), {path.partition('.')[0] for path in paths}
    for key, use in SPELLINGS.items():
        if key not in overridden and data.get(key) and not _is_variable(key, cfg.text, data):
            yield f'MMEngine does not read the top-level key {key!r}. Use {use}.'
    if cfg.get('custom_imports') and is_lazy_import(cfg):
        yield 'A lazy-import config ignores custom_imports. Import and pass the classes.'
