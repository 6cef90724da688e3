"""The estimators, in `orca.learn.pytorch` and `orca.learn.tf2`, and their metrics."""
