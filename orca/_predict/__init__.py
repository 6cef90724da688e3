"""Scores rows with a trained model. The estimators and the Spark ML stages share this code."""
