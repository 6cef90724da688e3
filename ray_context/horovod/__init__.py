"""Runs Horovod on a worker group, for `HorovodRayRunner` and for `backend="horovod"`."""
