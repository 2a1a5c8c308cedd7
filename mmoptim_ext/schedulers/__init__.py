"""Curves as pure functions of the step, and the schedulers that apply them."""
