"""Checks an estimator's input, whatever its kind, and converts it to `Blocks`.

Start at `inputs`, which chooses a subclass of `Rows` for each kind of input.
"""
