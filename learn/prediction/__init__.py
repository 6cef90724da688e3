"""Runs a model over rows, and holds its outputs as NumPy arrays."""
