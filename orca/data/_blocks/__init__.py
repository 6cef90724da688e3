"""Stores tables in Ray's object store as `Blocks`, and moves rows there from the cluster.

`transfer` runs on the driver. The rows themselves go from Spark's executors to a `BlockOwner`
actor, either over a socket (`stream`, after `merged_partitions` for a DataFrame) or through raydp
(`raydp_transfer`). Those of Spark Connect take `connect_transfer`, and perhaps `staging`. On
the way out of the JVM, `packing` keeps many numeric columns in one array.
"""
