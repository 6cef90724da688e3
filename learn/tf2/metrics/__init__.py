"""Computes Keras's metrics and the speed statistics over the rows of all workers."""
