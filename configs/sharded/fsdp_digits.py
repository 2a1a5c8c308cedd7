# MMEngine's FSDPStrategy, through the subclass that resumes.
_base_ = ['../_base_/sharded_vit.py']

strategy = dict(type='SafeFSDPStrategy', units=['Block'])
