"""Saves and restores what training has changed in a torch model."""
