# Each rank keeps a share of AdamW's state:
#   bash tools/dist_train.sh configs/dcn/dcn_digits_zero.py 2
_base_ = './dcn_digits.py'

optim_wrapper = dict(optimizer=dict(type='ZeroShardedOptimizer', optimizer_type='AdamW'))
train_dataloader = dict(batch_size=32)  # for each of two ranks
