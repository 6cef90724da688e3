"""The TrainingOperator, whose methods replace a step, an epoch or validation of the loop."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar

import torch

from learn.errors import ArgumentError
from learn.pytorch import loop, validation
from learn.pytorch.metrics import reporting
from learn.pytorch.metrics.meters import Timers
from learn.pytorch.metrics.operator_stats import as_dict
from learn.pytorch.runner_view import RunnerView
from learn.pytorch.state import EpochState, TrainState, ValidationState

Info = Mapping[str, Any]

_LOOP_METHODS = ("train_epoch", "train_batch", "validate", "validate_batch", "forward_batch")


def _runner_property(name: str, doc: str) -> property:
    return property(lambda self: getattr(self._runner, name), doc=doc)


class _OverridableAttribute:
    """Reads an attribute of the runner, unless a subclass assigns something else to the name."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, operator: TrainingOperator | None, owner: type) -> Any:
        return self if operator is None else getattr(operator._runner, self._name)


class TrainingOperator:
    """Replaces parts of the training loop. Pass a subclass as `training_operator_cls`.

    Each worker creates one instance. When a `backward()` in its methods returns, the gradients are
    those of the whole global batch.
    """

    _creators: ClassVar[Mapping[str, Any]] = {}

    def __init__(self, runner: RunnerView) -> None:
        self._runner = runner

    @classmethod
    def from_creators(
        cls,
        model_creator: Callable[..., Any],
        optimizer_creator: Callable[..., Any],
        data_creator: Callable[..., Any] | None = None,
        scheduler_creator: Callable[..., Any] | None = None,
        loss_creator: Any = None,
    ) -> type[TrainingOperator]:
        """Returns a subclass that holds these creators, so that `fit` and `evaluate` need no data.

        The data creator returns a loader, or a training and a validation loader.
        """
        creators = {
            "model": model_creator,
            "optimizer": optimizer_creator,
            "data": data_creator,
            "scheduler_creator": scheduler_creator,
            "loss": loss_creator,
        }
        return type(cls.__name__, (cls,), {"_creators": creators})

    config = _runner_property("config", "This worker's copy of the estimator's `config`.")
    model = _runner_property("model", "The first of `models`.")
    models = _runner_property("models", "The list of what `model=` made.")
    optimizer = _runner_property("optimizer", "The first of `optimizers`, or None.")
    optimizers = _runner_property("optimizers", "The list of what `optimizer=` made.")
    criterion = _runner_property("criterion", "The loss, or None.")
    world_rank = _runner_property("rank", "This worker's rank, counted from 0.")
    is_filler = _runner_property("is_filler", "Whether this step's batch is a filler, at weight 0.")
    sample_weight = _OverridableAttribute("sample_weight")
    world_size = _OverridableAttribute("size")
    device = _OverridableAttribute("device")
    scaler = _OverridableAttribute("scaler")
    train_loader = _OverridableAttribute("train_loader")
    validation_loader = _OverridableAttribute("val_loader")

    @property
    def scheduler(self) -> Any:
        """The first of `schedulers`, or None."""
        return next(iter(self.schedulers), None)

    @property
    def schedulers(self) -> list[Any]:
        """The list of what `scheduler_creator=` made."""
        state = self._runner.train_state
        if state.schedule.is_deferred and not (state.current_epoch or state.current_validation):
            raise ArgumentError(
                "The scheduler does not exist yet in setup, because its creator needs the steps "
                "that fit counts. Use self.scheduler in train_epoch or train_batch, or put "
                "'steps_per_epoch' and 'total_steps' in config= yourself."
            )
        return state.schedulers

    @property
    def use_tqdm(self) -> bool:
        """The value of `use_tqdm` that `from_torch` was given."""
        return self._runner.train_state.use_tqdm

    @property
    def use_fp16(self) -> bool:
        """Whether the precision is "fp16", in which case a loss must go through `self.scaler`."""
        return self._runner.train_state.step_options.precision == "fp16"

    @property
    def global_step(self) -> int:
        """The number of finished steps. The loop counts them, so assigning to it has no effect."""
        return self._runner.global_step

    @global_step.setter
    def global_step(self, value: int) -> None:
        pass

    @property
    def timers(self) -> Timers:
        """The profile's timers. `with self.timers.record("name"):` adds `mean_name_s` to it."""
        return self._runner.train_state.timers

    def setup(self, config: dict[str, Any]) -> None:
        """Runs wherever the model is built, after the creators and before saved state is loaded."""

    def train_epoch(self, iterator: Iterable[Any], info: Info, callbacks: Any = None) -> Any:
        """Trains for one epoch, and returns its statistics over all workers.

        An override must train on each batch before it takes the next.
        """
        state = self._runner.train_state
        epoch = _current_epoch(state)
        epoch.steps_schedulers = True
        for batch in iterator:
            result = self.train_batch(batch, self._batch_info(info))
            epoch.operator_stats = as_dict("train_batch", result)
        return reporting.gather_train_totals(state, epoch)

    def train_batch(self, batch: Any, batch_info: Info) -> Any:
        """Trains on a batch. Returns `train_loss`, `num_samples` and other means over its rows."""
        state = self._runner.train_state
        state.batch = batch
        loop.train_step(state, _current_epoch(state))
        loss = state.loss.item() if torch.is_tensor(state.loss) else state.loss
        return {"train_loss": loss, "num_samples": state.step_info.rows}

    def validate(self, val_iterator: Iterable[Any], info: Info, metrics: Any = None) -> Any:
        """Returns the results over all workers. `metrics` has an accumulator for each name."""
        state = self._runner.train_state
        current = _current_validation(state)
        for batch in val_iterator:
            result = self.validate_batch(batch, self._batch_info(info))
            validation.add_operator_stats(state, current, as_dict("validate_batch", result))
        return validation.gather_totals(state, current)

    def validate_batch(self, batch: Any, batch_info: Info) -> Any:
        """Scores a batch. Returns `val_loss`, `num_samples` and other means over its rows."""
        state = self._runner.train_state
        state.output, state.target, state.loss = self.forward_batch(batch, batch_info)
        validation.score(state, _current_validation(state))
        loss = {} if state.loss is None else {"val_loss": float(state.loss)}
        return loss | {"num_samples": state.step_info.rows}

    def forward_batch(self, batch: Any, batch_info: Info) -> tuple[Any, Any, Any]:
        """Runs the forward pass of validation, and returns `(output, target, loss)`."""
        state = self._runner.train_state
        state.batch = batch
        validation.forward(state)
        return state.output, state.target, state.loss

    def predict_batch(self, batch: Any) -> Any:
        """Returns the model's output for a list of features."""
        state = self._runner.train_state
        state.batch = batch
        state.callbacks.call_main("on_pred_forward")
        return state.output

    def state_dict(self) -> Any:
        """Returns the state to save under "operator". The rest is lost if workers are replaced."""

    def load_state_dict(self, state_dict: Any) -> None:
        """Restores what `state_dict` returned. It runs after `setup`."""

    def _batch_info(self, info: Info) -> dict[str, Any]:
        return {"batch_idx": self._runner.batch_idx, "global_step": self.global_step, **info}


def creators_of(cls: type[TrainingOperator]) -> Mapping[str, Any]:
    """Returns what `from_creators` was given, keyed as from_torch's arguments are, or by "data"."""
    return cls._creators


def overrides(cls: type[TrainingOperator] | None, *methods: str) -> bool:
    """Returns whether the class replaces the default of any of these methods."""
    return cls is not None and any(
        getattr(cls, method) is not getattr(TrainingOperator, method) for method in methods
    )


def overridden_methods(cls: type[TrainingOperator] | None) -> frozenset[str]:
    """Returns the names of the training and validation methods that the class replaces."""
    return frozenset(method for method in _LOOP_METHODS if overrides(cls, method))


def _current_epoch(state: TrainState) -> EpochState:
    assert state.current_epoch is not None, (
        "train_epoch and train_batch work only during training. Call the estimator's fit."
    )
    return state.current_epoch


def _current_validation(state: TrainState) -> ValidationState:
    assert state.current_validation is not None, (
        "This method works only during validation. Call the estimator's evaluate."
    )
    return state.current_validation
