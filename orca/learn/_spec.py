"""Describes an estimator completely, so that any process can build one like it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from learn.data.columns import Selection
from learn.runner import RunnerFactory
from learn.serialization import Serialized
from learn.state.resume_point import ResumePoint
from learn.state.snapshot import Snapshot
from learn.step_options import StepOptions
from orca.data.storage import Location
from orca.learn._recovery.checkpoint_file import StateFormat
from orca.learn._recovery.model_description import Describer, ModelDescription
from orca.learn._reporting.listener import FitListener
from orca.learn._workers import WorkerManager, WorkerSettings
from ray_context.sizing import WorkerShape


class Framework(ABC):
    """The few things that the driver does differently for torch and for Keras."""

    state_format: ClassVar[StateFormat]
    describer: ClassVar[Describer]

    @property
    def name(self) -> str:
        return self.state_format.name

    @abstractmethod
    def serialize(self, model_spec: Any) -> Serialized[Any]:
        """Returns the model spec as a RunnerFactory holds it. `describer.opened` reverses this."""

    @abstractmethod
    def weights_of(self, snapshot: Snapshot) -> Snapshot:
        """Returns the snapshot with only the state that predicting needs."""

    @abstractmethod
    def count_parameters(self, snapshot: Snapshot) -> int:
        """Counts the values in the snapshot's weights, and in buffers such as BatchNorm's."""

    @abstractmethod
    def decode_stats(self, content: bytes) -> Any:
        """Decodes one worker's statistics of one epoch, as `FitPosition.results` holds them."""

    @abstractmethod
    def check_loader_settings(self, config: Mapping[str, Any], selection: Selection) -> None:
        """Raises if the config has DataLoader settings that cannot be applied to these columns."""

    @abstractmethod
    def to_file(self, snapshot: Snapshot, model: ModelDescription) -> bytes:
        """Returns the content of the file that `save_checkpoint` writes."""

    def fit_metadata(
        self, model_spec: Any, options: Any, model: ModelDescription
    ) -> dict[str, Any]:
        """Returns the framework's own additions to the metadata of a fit's snapshots."""
        return {}


@dataclass(frozen=True, kw_only=True)
class EstimatorSpec:
    """Holds an estimator's checked arguments, and none of its training state.

    `from_torch` and `from_keras` make one and call `build`. Tuning sends it to the trials, each of
    which builds an estimator with its own config.
    """

    estimator_class: Callable[..., Any]
    framework: Framework
    # The user's creators, config and step options, as a TorchSpec or a KerasSpec. The factory holds
    # a serialized copy of it, from which the runners are built.
    model_spec: Any
    factory: RunnerFactory
    worker_settings: WorkerSettings
    worker_shape: WorkerShape  # what those settings asked for when the spec was made
    seed: int | None  # None if the user gave none
    model_dir: Location | None
    log_level: int
    allows_bar: bool = True  # False hides the progress bar, whatever a call asks for
    sync_stats: bool = False  # only torch has this argument
    # The indexes of the randomly initialized parameters of a module that was given as `model=`.
    random_parameters: Collection[int] = ()

    @property
    def config(self) -> dict[str, Any]:
        return self.model_spec.config

    @property
    def step_options(self) -> StepOptions:
        return self.model_spec.step_options

    def build(
        self,
        snapshot: Snapshot | None = None,
        *,
        workers: WorkerManager | None = None,
        listeners: Sequence[FitListener] = (),
        resume_point: ResumePoint | None = None,
    ) -> Any:
        """Returns a new estimator. This starts nothing, and needs no context.

        Args:
            snapshot: The estimator's first state. By default, it has a new model.
            workers: Provides the workers. By default, they come from the active context.
            listeners: Hear the events of every fit.
            resume_point: The estimator's first fit continues the call that this point is from.
        """
        return self.estimator_class(
            self, snapshot, workers=workers, listeners=listeners, resume_point=resume_point
        )

    def with_model_spec(self, model_spec: Any) -> EstimatorSpec:
        factory = replace(self.factory, spec=self.framework.serialize(model_spec))
        return replace(self, model_spec=model_spec, factory=factory)

    def with_config(self, overrides: Mapping[str, Any]) -> EstimatorSpec:
        """Returns a spec whose config is this one's, updated with `overrides`."""
        model_spec = self._copy_model_spec()
        return self.with_model_spec(replace(model_spec, config={**model_spec.config, **overrides}))

    def _copy_model_spec(self) -> Any:
        """Returns the user's objects as they were when the spec was made."""
        return self.framework.describer.opened(self.factory.spec)

    # A pickle holds only the factory's copy of the model spec. The original may contain a large
    # model, and the user may have changed it since.

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"model_spec": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        vars(self)["model_spec"] = self._copy_model_spec()
