# Trains a small ViT from scratch, for one pass over Fashion-MNIST.
_base_ = ['../_base_/default_runtime.py', '../_base_/fashion_mnist.py']

model = dict(type='ExampleClassifier', backbone=dict(type='ExampleViT', patch=7))
optim_wrapper = dict(
    constructor='LayerDecayOptimWrapperConstructor',
    optimizer=dict(type='FastMuon', lr=6e-3, betas=(0.9, 0.95), weight_decay=0.05),
    paramwise_cfg=dict(layer_decay_rate=1.0, no_decay_keywords=['pos_embed']),
    clip_grad=dict(max_norm=1.0),
)
param_scheduler = dict(type='WarmupAnnealingLR', warmup_ratio=0.1, by_epoch=False)
train_cfg = dict(by_epoch=True, max_epochs=1)
train_dataloader = dict(batch_size=128, dataset=dict(size=None, pipeline=[]))
val_dataloader = dict(dataset=dict(pipeline=[]))
test_dataloader = val_dataloader
