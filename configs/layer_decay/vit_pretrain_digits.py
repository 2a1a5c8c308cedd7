# Pre-trains a ViT without labels, with SparK's optimizer and schedules. Train this before
# vit_finetune_digits.py.
_base_ = ['../_base_/default_runtime.py', '../_base_/digits.py']

model = dict(type='ExampleMaskedPretraining', backbone=dict(type='ExampleViT'))
optim_wrapper = dict(
    constructor='LayerDecayOptimWrapperConstructor',
    optimizer=dict(
        type='FastLamb', lr=1e-2, betas=(0.9, 0.95), weight_decay=0.04, always_adapt=False
    ),
    # From scratch no layer deserves a lower lr; the constructor still splits the weight decay.
    paramwise_cfg=dict(layer_decay_rate=1.0, no_decay_keywords=['pos_embed', 'mask_token']),
    clip_grad=dict(max_norm=5.0),
)
default_hooks = dict(
    param_scheduler=dict(type='LrWdAnnealingHook', warmup_epochs=3, final_weight_decay=0.2),
    checkpoint=dict(save_param_scheduler=False),  # the hook has no state
)
train_cfg = dict(by_epoch=True, max_epochs=40, val_interval=10)
