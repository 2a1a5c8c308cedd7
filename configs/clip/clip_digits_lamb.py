_base_ = './clip_digits.py'

optim_wrapper = dict(optimizer=dict(type='FastLamb', lr=2e-2))
