"""Reading and writing checkpoints safely, and fitting a saved state to a changed config."""
