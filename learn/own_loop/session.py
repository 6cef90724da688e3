"""One worker's state while it runs a user's loop. The functions of `orca.train` act on it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

from learn.distributed.channel import Channel
from learn.distributed.worker_info import WorkerInfo
from learn.errors import ArgumentError
from learn.own_loop.checkpoint import CheckpointData
from learn.own_loop.position import PositionTracker
from learn.own_loop.reader import DatasetFeed, ShardReader, raise_if_stop_requested
from learn.own_loop.repeated_epoch import RepeatedEpochCheck


class LoopChannel(Channel, Protocol):
    """A `Channel` on which a worker can also wait for the driver."""

    def flush(self) -> None:
        """Waits, for a bounded time, until the driver has received all that was sent."""


@dataclass(frozen=True, kw_only=True)
class LoopSpec:
    """What the driver tells every worker about one attempt at the loop."""

    backend: str
    seed: int
    datasets: Sequence[DatasetFeed] = ()


@dataclass(frozen=True)
class ReportMessage:
    """What one call of `report` sends to the driver."""

    metrics: dict[str, Any]
    checkpoint: CheckpointData | None = None
    checkpoint_ignored: bool = False  # whether a rank other than 0 gave a checkpoint


class Session:
    """Holds the shard readers and the starting checkpoint of one attempt, and sends its reports."""

    def __init__(
        self,
        spec: LoopSpec,
        worker_info: WorkerInfo,
        channel: LoopChannel,
        checkpoint: CheckpointData | None,
    ) -> None:
        self.backend, self.worker_info = spec.backend, worker_info
        self._seed, self._channel, self._checkpoint = spec.seed, channel, checkpoint
        self._checkpoint_is_unread = checkpoint is not None
        restored = checkpoint or CheckpointData()
        self._repeated_epoch = RepeatedEpochCheck(restored)
        self.readers: dict[str, ShardReader] = {}
        trackers: list[PositionTracker] = []
        for dataset in spec.datasets:
            position = PositionTracker(
                dataset.name,
                restored.position(dataset.name),
                trackers,
                saves_checkpoints=worker_info.rank == 0,
            )
            self.readers[dataset.name] = ShardReader(
                dataset,
                channel,
                worker_info,
                position,
                seed=spec.seed,
                checkpoint_workers=restored.workers,
            )

    def read_checkpoint(self) -> CheckpointData | None:
        """Returns the checkpoint from which this attempt starts, and notes that it was read."""
        self._checkpoint_is_unread = False
        return self._checkpoint

    def check_checkpoint_was_read(self) -> None:
        """Raises if rank 0 has ignored its checkpoint. Other ranks may get the state from it."""
        if self._checkpoint_is_unread and self.worker_info.rank == 0:
            raise ArgumentError(
                "The loop was started from a checkpoint and has not read it, so its model has "
                "missed the training that came before. Call train.get_checkpoint() at the start "
                "of the loop, and restore the model and the optimizer from it."
            )

    def report(self, metrics: Any, make_checkpoint: Callable[[], CheckpointData] | None) -> None:
        """Sends a report without waiting for any peer. Only rank 0 calls `make_checkpoint`."""
        raise_if_stop_requested(self._channel)
        if not isinstance(metrics, Mapping):
            raise ArgumentError(f"report takes a dict, such as {{'loss': 0.1}}, not {metrics!r}.")
        plain = {name: _plain_metric(name, value) for name, value in metrics.items()}
        if make_checkpoint is None or self.worker_info.rank:
            self._channel.send(ReportMessage(plain, checkpoint_ignored=make_checkpoint is not None))
            return
        self.check_checkpoint_was_read()
        positions = {name: reader.position.save() for name, reader in self.readers.items()}
        checkpoint = replace(
            make_checkpoint(), positions=positions, seed=self._seed, workers=self.worker_info.size
        )
        if not any(reader.position.has_chosen_epoch for reader in self.readers.values()):
            self._repeated_epoch.check(checkpoint)
        self._channel.send(ReportMessage(plain, checkpoint))
        # Waiting makes the checkpoint outlive this worker, and keeps checkpoints from piling up
        # here when the driver is slow.
        self._channel.flush()


def _plain_metric(name: Any, value: Any) -> Any:
    """Returns a copy without tensors, so that it holds no graph and the driver needs no torch."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if hasattr(value, "numpy"):
        return _plain_metric(name, value.numpy())
    if isinstance(value, Mapping):
        return {key: _plain_metric(name, member) for key, member in value.items()}
    if isinstance(value, list | tuple):
        return [_plain_metric(name, member) for member in value]
    if value is None or isinstance(value, int | float | str | bytes):
        return value
    raise ArgumentError(
        f"The metric {name!r} holds a {type(value).__name__}. Report numbers, text, arrays or "
        "tensors, and put anything else in checkpoint= or in what the loop returns."
    )
