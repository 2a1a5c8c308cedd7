# Pass a checkpoint of mar_digits_constant.py to --branch-from. The lr then falls to 0 by
# `max_epochs`, which should be about 1.25 times the checkpoint's epoch.
_base_ = 'mar_digits.py'

param_scheduler = dict(
    _delete_=True, type='WarmupAnnealingLR', curve='sqrt', from_present=True, by_epoch=False
)
