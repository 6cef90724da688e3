"""Starts, joins and stops Spark, and runs code on its executors."""
