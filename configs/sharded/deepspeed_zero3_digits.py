# DeepSpeed shards the optimizer's state, the gradients and the weights.
_base_ = ['../_base_/sharded_vit.py']

strategy = dict(type='SafeDeepSpeedStrategy', zero_optimization=dict(stage=3))
