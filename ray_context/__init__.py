"""Starts Ray and Spark, and runs groups of workers on them. It knows no machine learning.

Start reading at `cluster.py` for starting and stopping, and at `workers/group.py` for the workers.
The public names of this package are exported by `orca`.
"""
