"""Finds the keys of a config that nothing reads, or that hold the wrong kind of value."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from mmengine.config import Config

from ..checks import ConfigError, is_quoted_number, nearest, walk_nested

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
# Published configs have left-overs of these, and they train the same model without them.
_HARMLESS = (
    *('fp16', 'data', 'log_config', 'workflow', 'evaluation', 'dist_params', 'workers_per_gpu'),
)
# MMEngine fails on a quoted number under these keys, but sometimes only after the first epoch.
_COUNT = re.compile(
    r'((train|val)_dataloader|train_cfg|randomness|default_hooks\.\w+|optim_wrapper)\.(batch_size|'
    r'num_workers|max_epochs|max_iters|(val_)?interval|max_keep_ckpts|seed|accumulative_counts)'
)


def _misspelt(key: str) -> str | None:
    """Return the runner's key of which this one is a misspelling, if any.

    >>> [_misspelt(key) for key in ('load_form', 'work_dirs', 'tta_dataloader', 'val_cfg2')]
    ['load_from', 'work_dir', None, None]
    """
    meant = nearest(key, _RUNNER_KEYS, cutoff=0.88)
    if not meant or abs(len(key) - len(meant)) > 1 or (meant in key and key != f'{meant}s'):
        return None
    if key.count('_') != meant.count('_'):
        return meant
    # A long word in common must not hide that a short one is another word.
    pairs = zip(key.split('_'), meant.split('_'))
    is_alike = all(sorted(a) == sorted(b) or nearest(a, [b], cutoff=0.8) for a, b in pairs)
    return meant if is_alike else None


def check_keys(cfg: Config) -> None:
    """Raise ConfigError for a key that cannot be what was meant."""
    for key in cfg:
        if meant := _misspelt(key):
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
    # None, True and False occur in any config, so they are no sign of a copy.
    return not isinstance(data[key], bool | None) and repr(data[key]) in held


def _unread(cfg: Config) -> Iterator[tuple[str, str]]:
    """Yield each top-level key that has no effect, with a message."""
    data = cfg.to_dict()
    for key, use in SPELLINGS.items():
        # As in `optimizer_config = dict(grad_clip=None)`, a key may ask for nothing.
        asks = any(v for _, v in walk_nested(data.get(key)) if not isinstance(v, Mapping))
        if asks and not _is_variable(key, cfg.text, data):
            yield key, f'MMEngine does not read the top-level key {key!r}. Use {use}.'


def unread_keys(cfg: Config) -> list[str]:
    """Return a warning for each key that has no effect, but was not refused."""
    return [message for _, message in _unread(cfg)]


def _is_left_over(key: str, cfg: Config) -> bool:
    """Might this be a variable whose value a later config, or a flag, has replaced where it counts?

    A config that a Runner has dumped keeps such variables, and has no bases.
    """
    if SPELLINGS[key] not in dict(walk_nested(cfg.to_dict())) or not SPELLINGS[key].endswith(key):
        return False
    has_bases = re.search(r'\b_base_\W*[=:]|read_base', cfg.text)
    return not (has_bases and re.search(rf'^\W*{key}\W*[=:]', cfg.text, re.MULTILINE))


def refuse_unread(cfg: Config, options: Mapping[str, Any], for_training: bool) -> None:
    """Refuse a setting that the run would ignore. `cfg` does not have the `options` yet."""
    for path, value in options.items():
        key, dot, rest = path.partition('.')
        if key in SPELLINGS and (dot or value is not None):
            use = SPELLINGS[key] + (dot + rest if SPELLINGS[key].endswith(key) else '')
            raise ConfigError(f'MMEngine does not read --cfg-options {path}. Use {use}.')
        # A hook may read a key of its own, but only one that the config has and does not copy.
        is_known = key in _READ_KEYS or key in SPELLINGS
        if not is_known and (key not in cfg or _is_variable(key, cfg.text, cfg.to_dict())):
            raise ConfigError(
                f'--cfg-options {path} would have no effect: MMEngine does not read {key!r}, and '
                'a variable has been copied by then. Set the key that uses it, by its full path.'
            )
    for key, message in _unread(cfg) if for_training else ():
        if not (key in _HARMLESS or key in options or _is_left_over(key, cfg)):
            raise ConfigError(f'{message} If it is not needed, set it to None.')
