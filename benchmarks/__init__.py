"""Compares orca's speed with its peers'. `python -m benchmarks --help` lists the sections."""
