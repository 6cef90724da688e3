"""Makes the workers' losses add up to the loss of the global batch."""
