"""The workers' side of `orca.train`, which runs a training loop that the user has written.

A `Session` holds one worker's state. It has a `ShardReader` for each data set, whose
`PositionTracker` knows how far the loop has read, so that a checkpoint can store that.
"""
