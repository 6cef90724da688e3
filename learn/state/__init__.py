"""The training state that a worker saves and restores, whatever its framework."""
