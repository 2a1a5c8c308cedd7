"""The exponential moving average of the weights: its hook, and checks on MMEngine's own."""
