"""What `mmoptim explain` works out from a config, and the ways in which it shows that."""
