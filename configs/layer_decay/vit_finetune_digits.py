# Fine-tunes the ViT that vit_pretrain_digits.py trains, with a lower lr for each earlier layer.
_base_ = ['../_base_/default_runtime.py', '../_base_/digits.py']

model = dict(
    type='ExampleClassifier',
    backbone=dict(type='ExampleViT'),
    pretrained='work_dirs/vit_pretrain_digits/epoch_40.pth',
)
optim_wrapper = dict(
    constructor='LayerDecayOptimWrapperConstructor',
    optimizer=dict(type='AdamW', lr=5e-3, weight_decay=0.05),
    paramwise_cfg=dict(layer_decay_rate=0.75, no_decay_keywords=['pos_embed']),
    clip_grad=dict(max_norm=5.0),
)
default_hooks = dict(
    param_scheduler=dict(type='LrWdAnnealingHook', warmup_epochs=3),
    checkpoint=dict(save_param_scheduler=False),  # the hook has no state
)
train_cfg = dict(by_epoch=True, max_epochs=30, val_interval=10)
