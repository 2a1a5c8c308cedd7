"""What happens around an update: the controller, its clock and its parts."""
