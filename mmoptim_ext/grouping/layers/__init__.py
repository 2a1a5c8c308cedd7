"""Finds the layers of a model, for layer decay."""
