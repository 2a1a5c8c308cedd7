# Fashion-MNIST, by Han Xiao, Kashif Rasul and Roland Vollgraf of Zalando (2017, MIT licence).
# The subset and the image size are chosen for a CPU; size=None takes a whole split.
data_root = '/usr/share/datasets/fashion-mnist'  # where Debian's dataset-fashion-mnist puts it
resize = dict(type='Resize', scale=(56, 56))

train_dataloader = dict(
    batch_size=32,
    dataset=dict(
        type='ExampleFashionMNIST',
        data_root=data_root,
        split='train',
        size=3200,
        pipeline=[resize, dict(type='RandomFlip', prob=0.5)],
    ),
    sampler=dict(type='DefaultSampler', shuffle=True),
    collate_fn=dict(type='default_collate'),
)
val_dataloader = dict(
    batch_size=100,
    dataset=dict(
        type='ExampleFashionMNIST', data_root=data_root, split='test', size=2000, pipeline=[resize]
    ),
    sampler=dict(type='DefaultSampler', shuffle=False),
    collate_fn=dict(type='default_collate'),
)
val_evaluator = dict(type='ExampleAverages')
val_cfg = dict()

test_dataloader = val_dataloader
test_evaluator = val_evaluator
test_cfg = dict()
