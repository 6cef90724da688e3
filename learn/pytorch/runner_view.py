"""The `runner` argument of a callback's hooks. docs/callbacks.md describes its attributes."""

import os
from typing import Any, Generic, TypeVar

import torch

from learn.distributed.channel import File
from learn.pytorch.data.loader import Loader
from learn.pytorch.saving import checkpoint
from learn.pytorch.state import TrainState

T = TypeVar("T")


class _StateField(Generic[T]):
    """A descriptor that reads and writes the field of the same name in the `TrainState`."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, runner: Any, owner: type) -> T:
        return self if runner is None else getattr(runner.train_state, self._name)  # type: ignore[return-value]

    def __set__(self, runner: Any, value: T) -> None:
        setattr(runner.train_state, self._name, value)


class RunnerView:
    """The part of `TorchRunner` that users' callbacks and operators may use.

    It exposes only the documented fields of the state. A callback can therefore keep an attribute
    of its own on the runner, such as `runner.history`, without overwriting one of the loop's.
    """

    train_state: TrainState

    models = _StateField[list[Any]]()
    optimizers = _StateField[list[Any]]()
    schedulers = _StateField[list[Any]]()
    criterion = _StateField[Any]()
    scaler = _StateField[torch.amp.GradScaler]()
    operator = _StateField[Any]()
    config = _StateField[dict[str, Any]]()
    device = _StateField[torch.device]()
    rank = _StateField[int]()
    size = _StateField[int]()

    epochs = _StateField[int]()
    num_epochs = _StateField[int]()
    global_step = _StateField[int]()
    epoch_stats = _StateField[dict[str, Any]]()
    train_loader = _StateField[Loader | None]()
    val_loader = _StateField[Loader | None]()
    stop = _StateField[bool]()

    batch = _StateField[Any]()
    batch_idx = _StateField[int]()
    output = _StateField[Any]()
    target = _StateField[Any]()
    loss = _StateField[Any]()
    metrics_stats = _StateField[dict[str, Any]]()

    @property
    def model(self) -> Any:
        return self.train_state.models[0]

    @property
    def optimizer(self) -> Any:
        return next(iter(self.train_state.optimizers), None)

    @property
    def scheduler(self) -> Any:
        return next(iter(self.train_state.schedulers), None)

    @property
    def sample_weight(self) -> torch.Tensor | None:
        """This batch's `weight_col`, for a MainCallback that computes its own loss."""
        return self.train_state.step_info.take_weights()

    @property
    def is_filler(self) -> bool:
        """Whether this worker has no rows in this step, and so runs a filler batch at weight 0."""
        return not self.train_state.step_info.rows

    def put(self, key: Any, value: Any) -> None:
        self.train_state.shared_values[key] = value

    def get(self, key: Any, default: Any = None) -> Any:
        return self.train_state.shared_values.get(key, default)

    update = put

    def remove(self, key: Any) -> None:
        del self.train_state.shared_values[key]

    def get_state_dict(self) -> dict[str, Any]:
        return checkpoint.to_state_dict(self.train_state.snapshot())

    def save_checkpoint(
        self, filepath: str | os.PathLike[str], save_weights_only: bool = False
    ) -> None:
        """Asks the driver to write a checkpoint. On ranks other than 0, it does nothing.

        Weights that have stopped being finite are not written, and the fit then raises.
        """
        state = self.train_state
        if state.rank == 0 and (
            state.finite_check is None or state.finite_check.weights_are_finite()
        ):
            snapshot = state.snapshot()
            snapshot = checkpoint.weights_of(snapshot) if save_weights_only else snapshot
            state.channel.send(File(os.fspath(filepath), checkpoint.to_file(snapshot)))
