"""The parts of `orca.data.shard`. Only the two conversions of DataFrames load pyspark."""
