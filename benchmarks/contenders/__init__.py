"""The contenders: orca, and the other ways to do the same work."""
