"""A class whose methods replace parts of the one loop: a step, an epoch, or validation."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar

import torch

from learn.errors import ArgumentError
from learn.pytorch.metrics.meters import Timers
from learn.pytorch.passes import as_dict

if TYPE_CHECKING:
    from learn.pytorch.runner import TorchRunner

Info = Mapping[str, Any]


def _of_runner(name: str, doc: str) -> property:
    return property(lambda self: getattr(self._runner, name), doc=doc)


class _Offered:
    """The runner's attribute, unless a subclass uses the name for something of its own."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, operator: TrainingOperator | None, owner: type) -> Any:
        return self if operator is None else getattr(operator._runner, self._name)


class TrainingOperator:
    """Subclass it, and pass the class as `training_operator_cls`. Each worker makes one.

    When a `backward()` in it returns, the gradients are those of the whole global batch.
    """

    # from_torch's arguments, and "data".
    _creators: ClassVar[Mapping[str, Any]] = {}

    def __init__(self, runner: TorchRunner) -> None:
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
        """A subclass that brings these with it, so that `fit` and `evaluate` need no data.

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

    config = _of_runner("config", "This worker's copy of the estimator's `config`.")
    model = _of_runner("model", "The first of `models`.")
    models = _of_runner("models", "What `model=` made, as a list.")
    optimizer = _of_runner("optimizer", "The first of `optimizers`, or None.")
    optimizers = _of_runner("optimizers", "What `optimizer=` made, as a list.")
    criterion = _of_runner("criterion", "The loss, or None.")
    world_rank = _of_runner("rank", "This worker's number, from 0.")
    is_filler = _of_runner("is_filler", "Whether this step's batch is a filler, at weight 0.")
    use_tqdm = _of_runner("_use_tqdm", "What `from_torch` was given as `use_tqdm`.")
    sample_weight, world_size = _Offered("sample_weight"), _Offered("size")
    device, scaler = _Offered("device"), _Offered("scaler")
    train_loader, validation_loader = _Offered("train_loader"), _Offered("val_loader")

    @property
    def scheduler(self) -> Any:
        """The first of `schedulers`, or None."""
        return next(iter(self.schedulers), None)

    @property
    def schedulers(self) -> list[Any]:
        """What `scheduler_creator=` made, as a list."""
        if self._runner._schedule.is_put_off and self._runner._pass is None:
            raise ArgumentError(
                "The scheduler does not exist yet in setup, because its creator needs the steps "
                "that fit counts. Use self.scheduler in train_epoch or train_batch, or put "
                "'steps_per_epoch' and 'total_steps' in config= yourself."
            )
        return self._runner.schedulers

    @property
    def use_fp16(self) -> bool:
        """Whether the precision is "fp16", whose losses go through `self.scaler`."""
        return self._runner._step_options.precision == "fp16"

    @property
    def global_step(self) -> int:
        """Steps finished. The loop counts them, so adding to it has no effect."""
        return self._runner.global_step

    @global_step.setter
    def global_step(self, value: int) -> None:
        pass

    @property
    def timers(self) -> Timers:
        """`with self.timers.record("name"):` adds `mean_name_s` to the profile."""
        return self._runner._timers

    def setup(self, config: dict[str, Any]) -> None:
        """After the creators, wherever the model is built, and before saved state is loaded."""

    def train_epoch(self, iterator: Iterable[Any], info: Info, callbacks: Any = None) -> Any:
        """Trains on each batch before taking the next. This one gives the global statistics."""
        steps = self._runner._pass
        steps.adjusts_rates = True
        for batch in iterator:
            steps.add(as_dict("train_batch", self.train_batch(batch, self._batch_info(info))))
        return steps.totals()

    def train_batch(self, batch: Any, batch_info: Info) -> Any:
        """Gives `train_loss`, `num_samples` and any other means over the batch's rows."""
        runner = self._runner
        runner.batch = batch
        runner._pass.work()
        loss = runner.loss.item() if torch.is_tensor(runner.loss) else runner.loss
        return {"train_loss": loss, "num_samples": runner._step.rows}

    def validate(self, val_iterator: Iterable[Any], info: Info, metrics: Any = None) -> Any:
        """Gives the global results. `metrics` has an accumulator for each, by name."""
        validation = self._runner._pass
        for batch in val_iterator:
            reported = self.validate_batch(batch, self._batch_info(info))
            validation.add(as_dict("validate_batch", reported))
        return validation.totals()

    def validate_batch(self, batch: Any, batch_info: Info) -> Any:
        """Gives `val_loss`, `num_samples` and any other means over the batch's rows."""
        runner = self._runner
        runner.output, runner.target, runner.loss = self.forward_batch(batch, batch_info)
        runner._pass.score()
        loss = {} if runner.loss is None else {"val_loss": float(runner.loss)}
        return loss | {"num_samples": runner._step.rows}

    def forward_batch(self, batch: Any, batch_info: Info) -> tuple[Any, Any, Any]:
        """For validation. Gives `(output, target, loss)`."""
        runner = self._runner
        runner.batch = batch
        runner._pass.forward()
        return runner.output, runner.target, runner.loss

    def predict_batch(self, batch: Any) -> Any:
        """Gives the output for a list of features."""
        runner = self._runner
        runner.batch = batch
        runner._hooks.main.on_pred_forward(runner)
        return runner.output

    def state_dict(self) -> Any:
        """Saved under "operator". What it leaves out is lost when workers are replaced."""

    def load_state_dict(self, state_dict: Any) -> None:
        """Takes what `state_dict` gave, after `setup`."""

    def _batch_info(self, info: Info) -> dict[str, Any]:
        return {"batch_idx": self._runner.batch_idx, "global_step": self.global_step, **info}


def overrides(kind: type[TrainingOperator] | None, *methods: str) -> bool:
    return kind is not None and any(
        getattr(kind, method) is not getattr(TrainingOperator, method) for method in methods
    )
