"""The driver's side of recovery: retries after a lost worker, checkpoints and `resume=True`."""
