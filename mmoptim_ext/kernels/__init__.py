"""All the arithmetic of an update. Every call to a private kernel of torch is in this folder.

A job (the norm, a step, the EMA) sorts its tensors into a table of batches. Each batch goes to one
of two back ends with the same functions: `triton_ops` on CUDA, and `torch_ops` for all else.
"""
