"""Calls the user's loss so that the workers' shares add up to the loss of the global batch."""
