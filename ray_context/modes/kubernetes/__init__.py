"""The Kubernetes modes, in which Spark's executors run in pods. Start reading at `session.py`."""
