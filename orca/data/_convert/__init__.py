"""Checks an estimator's input, whatever its kind, and converts it to `Blocks`."""
