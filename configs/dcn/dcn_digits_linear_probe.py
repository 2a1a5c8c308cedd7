# Trains a new head on the frozen backbone of dcn_digits.py. Train that first.
_base_ = './dcn_digits.py'

model = dict(pretrained='work_dirs/dcn_digits/epoch_20.pth')
optim_wrapper = dict(
    _delete_=True,
    constructor='DCNOptimWrapperConstructor',
    optimizer=dict(type='SGD', lr=0.1, momentum=0.9, weight_decay=0),
    paramwise_cfg=dict(rules=[dict(match='backbone', freeze=True)]),
)
train_cfg = dict(max_epochs=10)
