"""What stands around a user's own training loop inside a worker."""
