"""Saves and restores what training has changed in a Keras model."""
