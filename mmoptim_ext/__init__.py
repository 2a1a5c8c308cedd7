"""Parameter groups, schedules and optimizers for MMEngine. Importing registers their names."""
