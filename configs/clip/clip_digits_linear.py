_base_ = './clip_digits.py'

param_scheduler = dict(curve='linear')
