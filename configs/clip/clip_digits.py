# The CLIP recipe: AdamW, no decay for gains, biases and `logit_scale`, warm-up and a cosine.
_base_ = ['../_base_/default_runtime.py', '../_base_/digits.py']

model = dict(type='ExampleCLIP')
optim_wrapper = dict(
    constructor='CLIPOptimWrapperConstructor',
    optimizer=dict(type='AdamW', lr=2e-3, betas=(0.9, 0.98), eps=1e-6, weight_decay=0.2),
)
param_scheduler = dict(type='WarmupAnnealingLR', curve='cosine', warmup_ratio=0.1, by_epoch=False)
train_cfg = dict(by_epoch=True, max_epochs=20, val_interval=10)
