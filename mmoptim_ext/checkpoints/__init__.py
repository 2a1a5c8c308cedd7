"""Checkpoint files: writing them atomically, finding them, and reading them safely."""
