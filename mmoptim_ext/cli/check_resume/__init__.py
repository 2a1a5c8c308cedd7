"""Compares a resumed run with an unbroken one, behind `mmoptim check-resume`."""
