"""Input for Keras estimators."""
