"""Turns blocks, data sets and the user's iterables into batches of tensors."""
