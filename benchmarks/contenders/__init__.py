"""orca, and the other ways of doing its work."""
