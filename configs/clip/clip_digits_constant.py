_base_ = './clip_digits.py'

param_scheduler = dict(_delete_=True, type='WarmupAnnealingLR', curve='constant', by_epoch=False)
