# scikit-learn's bundled digits: 1,437 to train on and 360 held out. Nothing is downloaded.
train_dataloader = dict(
    batch_size=64,
    dataset=dict(type='ExampleDigits', split='train', pipeline=[dict(type='ExampleJitter')]),
    sampler=dict(type='DefaultSampler', shuffle=True),
    collate_fn=dict(type='default_collate'),
)
val_dataloader = dict(
    batch_size=120,
    dataset=dict(type='ExampleDigits', split='test'),
    sampler=dict(type='DefaultSampler', shuffle=False),
    collate_fn=dict(type='default_collate'),
)
val_evaluator = dict(type='ExampleAverages')
val_cfg = dict()

test_dataloader = val_dataloader
test_evaluator = val_evaluator
test_cfg = dict()
