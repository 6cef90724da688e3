"""Scores rows with a trained model, for the estimators and the Spark ML stages alike."""
