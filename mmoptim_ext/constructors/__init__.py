"""Constructors: the base class, and a few lines for each recipe."""
