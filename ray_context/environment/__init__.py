"""Checks the Python environment, and packs it for other nodes."""
