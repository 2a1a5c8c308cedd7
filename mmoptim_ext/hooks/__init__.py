"""Hooks for Runner and FlexibleRunner."""
