"""Limits the memory that function metrics take, since they need all rows at once."""

from learn.errors import DataError

# The predictions and labels of one pass, over all workers. Every worker receives all of them.
MAX_BYTES = 1 << 30


class MetricMemory:
    """Counts what one worker keeps for function metrics during one pass over the data."""

    def __init__(self, workers: int, steps: int | None) -> None:
        """`steps` is the length of the pass, if it is known and workers get equal shares."""
        self.kept_bytes = 0
        self._workers, self._steps = workers, steps
        self._sizes: list[tuple[int, int]] = []  # the distinct (bytes, rows) of the shares so far
        self._shares = 0

    def add(self, metric: str, nbytes: int, rows: int) -> None:
        """Counts one share, and raises as soon as it is clear that the pass exceeds the limit.

        If the first shares all have one size, the rest are expected to have it too.
        """
        self.kept_bytes += nbytes
        self._shares += 1
        if len(self._sizes) < 2 and (nbytes, rows) not in self._sizes:
            self._sizes.append((nbytes, rows))
        expected = 0
        if self._steps and self._shares >= 3 and len(self._sizes) == 1:
            # Other workers may have one row less, and the last batch may be short.
            expected = nbytes * ((rows - 1) * self._workers + 1) // rows * (self._steps - 1)
        check_metric_memory(metric, max(self.kept_bytes, expected))


def check_metric_memory(metric: str, nbytes: int) -> None:
    """Raises if the bytes exceed the limit. Pass the workers' total before gathering their rows."""
    if nbytes > MAX_BYTES:
        raise DataError(
            f"The metric {metric!r} needs the predictions and labels of all rows at once. They "
            f"take at least {nbytes / 2**20:,.0f} MiB, and the limit is {MAX_BYTES / 2**20:,.0f} "
            "MiB. Use a metric object that keeps running sums (a torchmetrics.Metric or a "
            "keras.metrics.Metric), or evaluate on a sample of the rows."
        )
