"""The position in the training data: passes over a data loader, its workers, random state."""
