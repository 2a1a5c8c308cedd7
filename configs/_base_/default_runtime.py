custom_imports = dict(imports=['mmoptim_ext', 'mmoptim_ext.examples'])
default_scope = 'mmengine'
default_hooks = dict(
    logger=dict(type='LoggerHook', interval=100),
    checkpoint=dict(type='CheckpointHook', interval=10, max_keep_ckpts=2),
)
# By default MMEngine would log a held-out loss averaged with those of earlier epochs.
log_processor = dict(mean_pattern='^(loss|time|data_time|grad_norm)$')
randomness = dict(seed=0)
