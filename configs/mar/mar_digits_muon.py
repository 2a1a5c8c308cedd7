# Muon for the hidden matrices and AdamW for the rest, at AdamW's lr and decay.
_base_ = './mar_digits.py'

optim_wrapper = dict(optimizer=dict(type='FastMuon'))
