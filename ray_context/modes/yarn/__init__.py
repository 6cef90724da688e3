"""Starts Spark on YARN, with the driver on this machine or in a container."""
