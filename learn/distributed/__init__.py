"""Collectives among a group's workers, on NumPy arrays and Python objects, for any framework."""
