"""Hyperparameter search on Ray Tune. See `auto_estimator.AutoEstimator`, and `hp` for spaces."""

try:
    import ray.tune  # noqa: F401
except ImportError as error:
    raise ImportError(
        f"Tuning needs Ray Tune, which cannot be imported ({error}). Run "
        "`pip install 'orca-estimator[tune]'` on every node."
    ) from error

__all__: list[str] = []
