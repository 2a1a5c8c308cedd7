"""Fits an optimizer's and a scheduler's saved state to this config. It knows no Runner."""
