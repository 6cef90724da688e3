"""The driver's side of an AutoEstimator search: runs Tune, monitors it and collects results."""
