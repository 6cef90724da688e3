"""Computes Keras's metrics over the rows of all workers."""
