"""The state that the training loop and its helpers read and change."""

from __future__ import annotations

import numbers
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from learn.data.plan import derive_seed
from learn.distributed.channel import Channel, ProgressThrottle
from learn.state.resume_point import ResumePoint
from learn.state.snapshot import Snapshot
from learn.tf2.data.model_inputs import InputAdapter
from learn.tf2.distributed import replicas
from learn.tf2.metrics.collection import Logs
from learn.tf2.options import Options
from learn.tf2.saving import checkpoint, model_state
from learn.tf2.steps import StepFunctions, StepKind
from learn.tf2.strategy import Strategy


@dataclass(kw_only=True)
class TrainProgress:
    """How far the model has been trained, over all calls of `fit`."""

    epoch: int = 0  # the number of finished epochs
    global_step: int = 0  # the number of finished steps
    history: tuple[dict[str, Any], ...] = ()  # the scalar logs of each finished epoch
    origin: dict[str, Any]  # the settings with which training began; see `model_state.origin_of`


@dataclass(kw_only=True)
class TrainState:
    """One worker's model and progress, with the arguments and the status of the current call.

    The runner makes a copy for each call. All copies share the objects in the first group of
    fields, so what a call does to the model and to `progress` outlives it.
    """

    model: Any  # a plain, local Keras model
    steps: StepFunctions
    input_adapter: InputAdapter
    strategy: Strategy
    channel: Channel
    config: dict[str, Any]
    seed: int
    progress: TrainProgress
    prepared_kinds: set[StepKind] = field(default_factory=set)  # see `prepare_steps`

    # The arguments of the call.
    options: Options = field(default_factory=Options)
    resume_point: ResumePoint = field(default_factory=ResumePoint)
    score_epoch: Callable[[TrainState, Logs], Logs] | None = None  # see `TFRunner.score_epoch`

    # The status of the call.
    interrupted: bool = False  # whether the workers have agreed to abandon it
    epoch_logs: Logs | None = None  # the logs of the last finished epoch
    has_run_a_step: bool = False
    throttle: ProgressThrottle = field(default_factory=ProgressThrottle, init=False)

    @property
    def epoch_seed(self) -> int:
        """The seed for this worker's random numbers in the current epoch."""
        return derive_seed(self.seed, self.progress.epoch, self.strategy.worker_info.rank)

    def prepare_steps(self, kind: StepKind, data: Any, seed: int) -> None:
        """Traces the step and seeds the layers, before the first step of a pass over the data.

        All ranks must call it together.
        """
        self.steps.prepare(kind, data, self.progress.global_step)
        if kind not in self.prepared_kinds:  # The first trace may have created weights and layers.
            self.prepared_kinds.add(kind)
            replicas.check_model(self.model, self.strategy.worker_info.size)
            self.steps.batch_norm.check()
            replicas.broadcast_variables(self.model, self.strategy)
        self.steps.random_state.reseed(seed, derive_seed(self.seed, self.progress.global_step))

    def check_replicas(self) -> None:
        """Raises if the workers' weights differ. All ranks must call it together."""
        replicas.check_weights(self.model, self.strategy, self.steps.batch_norm.statistics())

    def check_replicas_after_first_step(self) -> None:
        """Runs `check_replicas` once in a call, so that its error need not wait for an epoch."""
        if not self.has_run_a_step:
            self.has_run_a_step = True
            self.check_replicas()

    def finish_epoch(self, logs: Logs) -> None:
        """Counts the epoch, and adds its scalar logs to the history."""
        if self.score_epoch is not None:
            logs = logs | self.score_epoch(self, logs)
        scalars = {name: float(v) for name, v in logs.items() if isinstance(v, numbers.Real)}
        self.progress.epoch += 1
        self.progress.history += ({"epoch": self.progress.epoch} | scalars,)

    def snapshot(self) -> Snapshot:
        """Returns the weights, the optimizers' state and the progress, as they are now."""
        saved = model_state.capture(self.model, self.steps, self.progress.origin)
        return Snapshot(
            seed=self.seed,
            epoch=self.progress.epoch,
            global_step=self.progress.global_step,
            history=self.progress.history,
            state=checkpoint.pack(saved),
        )

    def restore(self, snapshot: Snapshot) -> None:
        """Sets the weights, the optimizers' state and the progress to those of the snapshot."""
        progress, saved = self.progress, checkpoint.state_of(snapshot)
        progress.epoch, progress.global_step = snapshot.epoch, snapshot.global_step
        progress.history = snapshot.history
        progress.origin = saved.origin or progress.origin
        model_state.restore(self.model, self.steps, saved)
