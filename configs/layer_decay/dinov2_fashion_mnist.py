# Fine-tunes a real pretrained model. Needs the `transformers` extra, and downloads 88 MB once.
_base_ = ['../_base_/default_runtime.py', '../_base_/fashion_mnist.py']

model = dict(
    type='ExampleClassifier',
    # Fine-tuning masks nothing, and DistributedDataParallel refuses a tensor that is never used.
    backbone=dict(type='ExampleHubBackbone', name='facebook/dinov2-small', use_mask_token=False),
)
optim_wrapper = dict(
    constructor='LayerDecayOptimWrapperConstructor',
    optimizer=dict(type='AdamW', lr=1e-4, weight_decay=0.05),
    paramwise_cfg=dict(
        layer_decay_rate=0.75, no_decay_keywords=['cls_token', 'position_embeddings']
    ),
    clip_grad=dict(max_norm=1.0),
)
param_scheduler = dict(type='WarmupAnnealingLR', warmup_ratio=0.1, by_epoch=False)
train_cfg = dict(by_epoch=True, max_epochs=1)
default_hooks = dict(logger=dict(interval=25))
