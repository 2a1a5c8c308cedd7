# As MAR does, evaluate and sample with an average of the weights, and hold the lr after warm-up.
_base_ = './mar_digits.py'

param_scheduler = dict(curve='constant')
# MAR's momentum of 1e-4 suits 250,000 updates. This run has 1,380.
custom_hooks = [dict(type='FastEMAHook', momentum=0.01), dict(type='ExampleSampleHook')]
