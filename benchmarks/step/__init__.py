"""The parts of optimizer_step.py."""
