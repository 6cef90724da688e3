"""Gradient accumulation, mixed precision, clipping, and the check that the weights are finite."""
