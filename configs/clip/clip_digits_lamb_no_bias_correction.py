_base_ = './clip_digits_lamb.py'

optim_wrapper = dict(optimizer=dict(bias_correction=False))
