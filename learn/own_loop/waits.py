"""How long a loop has waited for its batches."""

from array import array

import numpy as np


class Waits:
    def __init__(self) -> None:
        self._waits = array("d")
        self._rows = self._bytes = 0
        self._seconds = 0.0

    def add(self, *, waited: float, elapsed: float, rows: int, row_bytes: int) -> None:
        """`elapsed` is the time since the batch before, the loop's own work included."""
        self._waits.append(waited)
        self._rows += rows
        self._bytes += rows * row_bytes
        self._seconds += elapsed

    def summary(self) -> dict[str, float]:
        waits = self._waits[:]  # a copy, since tf.data adds to it from a thread of its own
        median, p95, longest = np.percentile(waits or [0.0], [50, 95, 100]).tolist()
        return {
            "batches": len(waits),
            "rows": self._rows,
            "wait_total": float(sum(waits)),
            "wait_median": median,
            "wait_p95": p95,
            "wait_max": longest,
            "mib_per_second": self._bytes / 2**20 / self._seconds if self._seconds else 0.0,
        }
