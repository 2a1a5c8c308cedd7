# torch's fully_shard. Each Block is gathered only while it is in use.
_base_ = ['../_base_/sharded_vit.py']

strategy = dict(type='FSDP2Strategy', units=['Block'])
