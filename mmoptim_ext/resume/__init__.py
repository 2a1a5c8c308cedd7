"""Fits saved state to the present run."""
