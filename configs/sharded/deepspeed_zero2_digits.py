# DeepSpeed shards the optimizer's state and the gradients.
_base_ = ['../_base_/sharded_vit.py']

strategy = dict(type='SafeDeepSpeedStrategy', zero_optimization=dict(stage=2))
