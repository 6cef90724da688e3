"""The implementation of XShards. `orca.data.shard` holds the public methods that call it."""
