"""Turns Arrow blocks into batches of NumPy arrays, in an order that no framework decides."""
