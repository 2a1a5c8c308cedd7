# Harmon's settings, in Harmon's style: a lazy-import config for FlexibleRunner. Such a config
# cannot inherit from one that names types by string, so this one stands alone.
# An lr of 1e-5 is for fine-tuning. To start from the model that mar_digits.py trains, add
#   --cfg-options load_from=work_dirs/mar_digits/epoch_60.pth
from mmengine.dataset import DefaultSampler, InfiniteSampler, default_collate
from mmengine.hooks import CheckpointHook, LoggerHook
from torch.optim import AdamW

from mmoptim_ext import AutocastOptimWrapper, MAROptimWrapperConstructor, WarmupAnnealingLR
from mmoptim_ext.examples import ExampleAverages, ExampleDigits, ExampleMAR, ExampleSampleHook

runner_type = 'FlexibleRunner'

model = dict(type=ExampleMAR)
optim_wrapper = dict(
    constructor=MAROptimWrapperConstructor,
    type=AutocastOptimWrapper,
    dtype='bfloat16',
    loss_scale=None,  # bfloat16 has the range of float32
    optimizer=dict(type=AdamW, lr=1e-5, betas=(0.9, 0.95), weight_decay=0.02),
    accumulative_counts=5,
    clip_grad=dict(max_norm=1.0),
)
param_scheduler = dict(type=WarmupAnnealingLR, warmup_ratio=0.03, per_update=True, by_epoch=False)
train_cfg = dict(by_epoch=False, max_iters=1000, val_interval=250)

train_dataloader = dict(
    batch_size=16,
    dataset=dict(type=ExampleDigits, split='train'),
    sampler=dict(type=InfiniteSampler, shuffle=True),
    collate_fn=dict(type=default_collate),
)
val_dataloader = dict(
    batch_size=120,
    dataset=dict(type=ExampleDigits, split='test'),
    sampler=dict(type=DefaultSampler, shuffle=False),
    collate_fn=dict(type=default_collate),
)
val_evaluator = dict(type=ExampleAverages)
val_cfg = dict()

test_dataloader = val_dataloader
test_evaluator = val_evaluator
test_cfg = dict()

default_hooks = dict(
    logger=dict(type=LoggerHook, interval=100, log_metric_by_epoch=False),
    checkpoint=dict(type=CheckpointHook, by_epoch=False, interval=250, max_keep_ckpts=2),
)
custom_hooks = [dict(type=ExampleSampleHook)]
log_processor = dict(by_epoch=False, mean_pattern='^(loss|time|data_time|grad_norm)$')
randomness = dict(seed=0)
