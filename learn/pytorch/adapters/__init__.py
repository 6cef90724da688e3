"""Fits a TrainingOperator and a compiled model into the training loop."""
