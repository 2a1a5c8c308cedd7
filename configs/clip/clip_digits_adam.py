_base_ = './clip_digits.py'

# Adam adds the decay to the gradient, so it takes a far smaller value than AdamW.
optim_wrapper = dict(optimizer=dict(type='Adam', weight_decay=1e-4))
