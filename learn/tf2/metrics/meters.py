"""Counts the steps, rows and seconds of one pass over the data, and reports them."""

from __future__ import annotations

import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from learn.data.batches import Share
from learn.distributed.channel import Progress
from learn.errors import DataError
from learn.tf2.callbacks import CallbackList
from learn.tf2.metrics.collection import Logs
from learn.tf2.state import TrainState


@dataclass
class Meter:
    """One worker's counts for one pass over the data. Checkpoints store these fields by name."""

    began: float = field(default_factory=time.perf_counter)
    waited: float = 0.0  # the seconds spent waiting for batches
    steps: int = 0
    rows: int = 0
    inherited_rows: int = 0  # the part of `rows` that was counted before a change of workers
    last_rows: int = 0  # of the last step
    last_logs: Logs = field(default_factory=dict)

    def time_waits(self, shares: Iterator[Share[Any]]) -> Iterator[Share[Any]]:
        """Yields the shares, and adds the time that each took to arrive to `waited`."""
        asked_at = time.perf_counter()
        for share in shares:
            self.waited += time.perf_counter() - asked_at
            yield share
            asked_at = time.perf_counter()

    def add_step(self, rows: int, logs: Logs) -> None:
        """Counts a step. One with no rows ran on a filler, so the earlier logs stay."""
        self.steps += 1
        self.rows += rows
        self.last_rows = rows
        self.last_logs = logs if rows else self.last_logs or dict.fromkeys(logs, 0.0)

    def to_dict(self) -> dict[str, Any]:
        """Returns the fields as plain values. `began` is relative to now, for another clock."""
        logs = {name: np.asarray(value) for name, value in self.last_logs.items()}
        return vars(self) | {"began": self.began - time.perf_counter(), "last_logs": logs}

    @staticmethod
    def from_dict(fields: dict[str, Any]) -> Meter:
        return Meter(**fields | {"began": fields["began"] + time.perf_counter()})

    @staticmethod
    def inherit(meters: list[Meter], steps: int) -> Meter:
        """Returns a meter that continues those of any number of earlier workers, even of none."""
        rows = sum(meter.rows for meter in meters)
        return Meter(
            began=min([time.perf_counter(), *(meter.began for meter in meters)]),
            waited=max((meter.waited for meter in meters), default=0.0),
            steps=steps,
            rows=rows,
            inherited_rows=rows,
        )


def report_progress(
    state: TrainState, callbacks: CallbackList, meter: Meter, steps: int | None, epoch: int | None
) -> None:
    """Sends the driver the progress and the callbacks' files, a few times a second at most.

    `steps` is the length of the pass, if it is known. `epoch` counts from 1, and is None in an
    evaluation.
    """
    if not (state.throttle.is_due() or meter.steps == steps):
        return
    state.steps.metrics.check()
    callbacks.send_files(between_steps=True)
    loss: Any = meter.last_logs.get("loss")
    progress = Progress(
        epoch=epoch,
        epochs=state.options.epochs.stop,
        step=meter.steps,
        steps=steps,
        rows=meter.rows * state.strategy.worker_info.size,
        loss=float(loss) if getattr(loss, "ndim", None) == 0 else None,
    )
    state.channel.send(progress)


def merge_results(state: TrainState, meter: Meter, data_name: str) -> tuple[Logs, Logs]:
    """Returns the logs and the speed statistics of a finished pass, over all workers.

    All ranks must call it together. `data_name` is for the error if there were no rows.
    """
    counts = (meter.rows, time.perf_counter() - meter.began, meter.waited)
    rows, seconds, waits = zip(*state.strategy.all_gather_objects(counts), strict=True)
    if not sum(rows):
        raise DataError(
            f"The {data_name} is empty: the data creator gave no batch. Check that the data has "
            "rows, and that they are not all dropped or skipped."
        )
    statistics = {
        "num_samples": sum(rows),
        "batch_count": meter.steps,
        "seconds": max(seconds),
        "rows_per_second": sum(rows) / max(seconds),
        "data_wait_seconds": max(waits),
    }
    own_rows = meter.rows - meter.inherited_rows
    return state.steps.metrics.merge_logs(meter.last_logs, meter.last_rows, own_rows), statistics
