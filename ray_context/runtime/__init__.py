"""Starts and stops Ray: on this machine, inside Spark's executors, or underneath Spark."""
