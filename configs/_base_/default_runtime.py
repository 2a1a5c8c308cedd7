custom_imports = dict(imports=['mmoptim_ext', 'mmoptim_ext.examples'])
default_scope = 'mmengine'
default_hooks = dict(
    logger=dict(type='LoggerHook', interval=100),
    checkpoint=dict(type='CheckpointHook', interval=10, max_keep_ckpts=2),
)
randomness = dict(seed=0)
