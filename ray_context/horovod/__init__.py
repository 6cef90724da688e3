"""Runs Horovod on a group of workers."""
