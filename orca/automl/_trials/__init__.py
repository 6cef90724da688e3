"""Runs an estimator's `fit` as a Tune trial, for both AutoEstimator and `as_trainable`."""
