"""Reads CSV files.

On the driver, `options` resolves the keywords, and `sample` and `header` check them against the
start of the first file. In the executors, `reader` checks every row and has pandas parse it.
"""
