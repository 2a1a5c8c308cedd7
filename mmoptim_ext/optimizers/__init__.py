"""Optimizers, the mixed-precision wrapper, and what is done to an optimizer once it is built."""
