"""Computes metrics and statistics over the rows of all workers."""
