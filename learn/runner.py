"""What the driver asks of a runner, whatever its framework."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

from learn.data.batches import Feed
from learn.data.columns import Batch, InputSignature
from learn.distributed.channel import Channel, LocalChannel
from learn.distributed.worker_info import WorkerInfo
from learn.prediction.outputs import Output as Output
from learn.serialization import Serialized
from learn.state.resume_point import ResumePoint
from learn.state.snapshot import Snapshot


class Runner(Protocol):
    """Owns the model and its optimizer. `options` are the framework's own arguments of the call."""

    @property
    def input_signature(self) -> InputSignature: ...

    def fit(
        self, train: Feed, validation: Feed | None, options: Any, resume_point: ResumePoint
    ) -> Any:
        """Gives a list, with an item for each epoch that this attempt finishes.

        Rank 0 sends a Snapshot through the channel after every epoch, and now and then within one.
        """

    def evaluate(self, feed: Feed, options: Any) -> Any: ...

    def predicting(self, options: Any) -> AbstractContextManager[Callable[[Batch, int], Output]]:
        """Gives a function of a batch and its number of rows. It talks to no peer."""

    def snapshot(self) -> Snapshot: ...

    def close(self) -> None:
        """Leaves the group, which frees any peer that waits for this worker in a collective."""


@dataclass(frozen=True, kw_only=True)
class RunnerFactory:
    """How to build a runner in any process."""

    # Called as runner(spec, strategy, channel, snapshot, predict_only=...).
    runner: Callable[..., Runner]
    spec: Serialized[Any]  # the user's creators and settings
    # The class that joins a group. It takes a WorkerInfo, and its `title` names the backend.
    strategy: Any
    lone_strategy: Callable[[WorkerInfo], Any]
    # Asked in a worker that is to be used again: whether it can no longer reach its peers.
    is_spent: Callable[[], bool] | None = None
    # Whether the workers need Horovod's rendezvous, and creators may ask `hvd` for their number.
    uses_horovod: bool = False
    hook: Serialized[Callable[[], object]] | None = None

    def initialize(self) -> None:
        """In a worker or a task, before anything is built. Never on the driver."""
        if self.hook is not None:
            self.hook.open()()

    def build(self, worker_info: WorkerInfo, channel: Channel, snapshot: Snapshot) -> Runner:
        # Opened first: an import that fails must not leave the peers waiting at the rendezvous.
        spec = self.spec.open()
        strategy = self.strategy(worker_info)
        try:
            return self.runner(spec, strategy, channel, snapshot, predict_only=False)
        except BaseException:
            strategy.close()
            raise

    def build_alone(
        self,
        snapshot: Snapshot,
        *,
        predict_only: bool,
        threads: int | None = None,
        has_gpu: bool = False,
    ) -> Runner:
        strategy = self.lone_strategy(WorkerInfo(threads=threads, has_gpu=has_gpu))
        return self.runner(
            self.spec.open(), strategy, LocalChannel(), snapshot, predict_only=predict_only
        )
