# A constant lr, with checkpoints from which mar_digits_cool_down.py can branch.
_base_ = 'mar_digits.py'

param_scheduler = dict(curve='constant')
train_cfg = dict(max_epochs=48, val_interval=12)
default_hooks = dict(checkpoint=dict(interval=12, max_keep_ckpts=-1))
