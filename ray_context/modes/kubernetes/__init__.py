"""Starts Spark with its executors in Kubernetes pods."""
