# What the configs in sharded/ share. Each adds only a strategy, and is started by
#   tools/dist_train.sh CONFIG RANKS
_base_ = ['./default_runtime.py', './digits.py']

runner_type = 'FlexibleRunner'
model = dict(type='ExampleClassifier', backbone=dict(type='ExampleViT'))
optim_wrapper = dict(
    constructor='LayerDecayOptimWrapperConstructor',
    optimizer=dict(type='AdamW', lr=5e-3, weight_decay=0.05),
    paramwise_cfg=dict(
        layer_decay_rate=0.9,
        no_decay_keywords=['pos_embed'],
        rules=[dict(match='patch_embed', freeze=True)],  # as in MoCo v3
    ),
    clip_grad=dict(max_norm=1.0),
)
param_scheduler = dict(type='WarmupAnnealingLR', warmup_ratio=0.1, by_epoch=False)
train_dataloader = dict(batch_size=32)
train_cfg = dict(by_epoch=True, max_epochs=20, val_interval=10)
