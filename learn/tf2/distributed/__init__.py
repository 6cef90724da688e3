"""Keeps the workers' gradients, weights and layer statistics equal."""
