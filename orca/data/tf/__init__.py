"""Prepares input for Keras estimators."""
