# InternImage's fine-tuning recipe: layer decay, and a tenth of the lr for deformable offsets.
_base_ = ['../_base_/default_runtime.py', '../_base_/digits.py']

model = dict(type='ExampleClassifier', backbone=dict(type='ExampleDeformableNet'))
optim_wrapper = dict(
    constructor='DCNOptimWrapperConstructor',
    optimizer=dict(type='AdamW', lr=4e-3, weight_decay=0.05),
    paramwise_cfg=dict(layer_decay_rate=0.9, dcn_lr_mult=0.1),
    clip_grad=dict(max_norm=5.0),
)
param_scheduler = dict(type='WarmupAnnealingLR', warmup_ratio=0.1, by_epoch=False)
train_cfg = dict(by_epoch=True, max_epochs=20, val_interval=10)
