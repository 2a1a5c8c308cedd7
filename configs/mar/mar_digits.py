# Learns to draw digits, and writes samples.png into the work dir.
_base_ = ['../_base_/default_runtime.py', '../_base_/digits.py']

model = dict(type='ExampleMAR')
optim_wrapper = dict(
    constructor='MAROptimWrapperConstructor',  # no decay for biases, norms and `diffloss`
    optimizer=dict(type='AdamW', lr=4e-3, betas=(0.9, 0.95), weight_decay=0.02),
    clip_grad=dict(max_norm=1.0),
)
param_scheduler = dict(type='WarmupAnnealingLR', warmup_ratio=0.05, by_epoch=False)
train_cfg = dict(by_epoch=True, max_epochs=60, val_interval=10)
train_dataloader = dict(dataset=dict(pipeline=[]))  # it would learn to draw the jitter's blur
custom_hooks = [dict(type='ExampleSampleHook')]
