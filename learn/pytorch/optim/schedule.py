"""Creates the learning rate schedulers, and decides when each of them is stepped."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from numbers import Real
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import CyclicLR, OneCycleLR, ReduceLROnPlateau, SequentialLR

from learn.errors import ArgumentError
from learn.pytorch.optim.step_counts import ConfigWithCounts, NotCountedYet, UncountableError

# These attributes of a scheduler depend on any earlier scheduler of the same optimizer.
_RATE_ATTRIBUTES = ("optimizer", "base_lrs", "_last_lr")


@dataclass(frozen=True)
class FitLength:
    """Says how long a call of fit trains, or how much of it is left."""

    epochs: int
    steps: int | None  # This is None if the data has no length.
    steps_per_epoch: int | None

    @staticmethod
    def of(epochs: int, max_steps: int | None, steps_per_epoch: int | None) -> FitLength:
        """Returns the length of a fit with these arguments. `max_steps` takes precedence."""
        if max_steps is None:
            return FitLength(epochs, steps_per_epoch and steps_per_epoch * epochs, steps_per_epoch)
        epochs = -(-max_steps // (steps_per_epoch or max_steps))
        return FitLength(epochs, max_steps, steps_per_epoch)

    def in_unit(self, unit: str) -> int | None:
        return self.steps if unit == "batch" else self.epochs


class Schedule:
    """Holds the schedulers, each with a unit, "batch" or "epoch", after which it is stepped.

    A creator that reads `steps_per_epoch` or `total_steps` is deferred until a fit has counted the
    steps. The first fit fixes the counts and the units, which are then saved with the schedulers.
    """

    def __init__(
        self,
        optimizers: Sequence[Optimizer],
        build_schedulers: Callable[[list[Optimizer], dict[str, Any]], list[Any]],
        config: dict[str, Any],
        step_freq: str | None,
        creating: Callable[[], AbstractContextManager[Any]],
    ) -> None:
        """Calls the scheduler creator, unless it has to be deferred.

        Args:
            step_freq: The user's `scheduler_step_freq`.
            creating: Returns the context in which the user's creators run.
        """
        self._optimizers, self._build_schedulers = list(optimizers), build_schedulers
        self._config, self._step_freq, self._creating = config, step_freq, creating
        self.schedulers: list[Any] = []
        self.is_deferred = False
        self.counts: dict[str, Any] = {}  # The step counts that the creator has read.
        self._units: list[str] | None = None  # `step_freq` takes precedence over these.
        self._due_unit = "epoch"
        # By id, where each per-batch scheduler stood after it was last stepped in this epoch.
        self._last_positions: dict[int, int | None] = {}
        if optimizers:
            try:
                self._create_schedulers(None)
            except NotCountedYet:
                self.is_deferred = True

    def begin_fit(self, length: FitLength) -> None:
        """Creates deferred schedulers and chooses the units, unless an earlier fit has done so."""
        if self._units is not None or length.steps == 0 or not length.epochs:
            return
        if self.is_deferred:
            counts = {"steps_per_epoch": length.steps_per_epoch, "total_steps": length.steps}
            own = self._config.get("steps_per_epoch")
            if length.steps is None and isinstance(own, int):
                counts["total_steps"] = own * length.epochs
            self.create_deferred(counts)
        self._units = [
            "batch" if is_sized or _is_sized_in_steps(scheduler, length) else "epoch"
            for scheduler, is_sized in zip(self.schedulers, self._sized_by_counts(), strict=True)
        ]

    def create_deferred(self, counts: Mapping[str, Any]) -> None:
        """Calls the creator that was deferred. A count that is missing or None is unknown."""
        self._create_schedulers(counts)
        self.is_deferred = False

    def check_length(self, remaining: FitLength, *, may_end_early: bool) -> None:
        """Raises before training if a schedule would end before the fit does."""
        for scheduler, unit in self._stepped_schedulers():
            steps_left = self._steps_left(scheduler, unit)
            needed = 1 if may_end_early else remaining.in_unit(unit) or 1
            if steps_left is not None and steps_left < needed:
                raise self._too_short_error(scheduler, unit, steps_left, remaining.in_unit(unit))

    def is_due(self, unit: str) -> bool:
        """Returns whether to call `on_lr_adjust` now that a "batch" or an "epoch" has ended.

        The next call of `step` then steps the schedulers that have this unit.
        """
        units = self._current_units() or [self._step_freq or "epoch"]
        if unit == "epoch":
            self._last_positions.clear()
        if is_due := any((own == "batch") == (unit == "batch") for own in units):
            self._due_unit = unit
        return is_due

    def step(self) -> None:
        """Steps the schedulers that are due. The default `on_lr_adjust` calls this."""
        for scheduler, unit in self._stepped_schedulers():
            if unit != self._due_unit:
                continue
            if unit == "batch" and self._step_freq is None:
                self._check_not_stepped_twice(scheduler)
            if (steps_left := self._steps_left(scheduler, unit)) is not None and steps_left < 1:
                raise self._too_short_error(scheduler, unit, steps_left, None)
            scheduler.step()
            if unit == "batch":
                self._last_positions[id(scheduler)] = _position(scheduler)

    def check_plateau_mode(self) -> None:
        if any(scheduler.mode != "min" for scheduler in self._plateau_schedulers()):
            raise ArgumentError(
                "ReduceLROnPlateau is stepped on the loss, so its mode must be 'min'. To follow a "
                "metric, pass scheduler_step_freq='manual' and step it in after_train_epoch."
            )

    def step_on_plateau(self, epoch_stats: Mapping[str, Any]) -> None:
        """Steps each ReduceLROnPlateau on the validation loss, or else on the training loss."""
        for scheduler in self._plateau_schedulers():
            if (loss := epoch_stats.get("val_loss", epoch_stats.get("train_loss"))) is None:
                raise ArgumentError(
                    "ReduceLROnPlateau needs the epoch's validation or training loss, but the "
                    "operator reports neither. Return 'train_loss' from it, or pass "
                    "scheduler_step_freq='manual' and step the scheduler yourself."
                )
            scheduler.step(loss)

    def state_dict(self) -> dict[str, Any] | None:
        """Returns the counts and units, or None if the schedulers step by epoch in any fit."""
        depends_on_fit = self.counts or any(map(_is_per_step_class, self.schedulers))
        if not (depends_on_fit and self._units):
            return None
        return {"counts": self.counts, "units": self._units}

    def restore(self, saved: Mapping[str, Any] | None, *, has_schedulers: bool) -> None:
        """Restores a `state_dict`. Call it before the optimizers and schedulers are restored."""
        counts = saved["counts"] if saved else {}
        if has_schedulers and (self.is_deferred or (counts and self.counts not in ({}, counts))):
            # This fails if the file comes from another scheduler, which `fit` then reports.
            with suppress(UncountableError):
                self.create_deferred(counts)
        # The saved units apply only if both creators read step counts, or neither does.
        is_alike = saved is not None and bool(counts) == bool(self.counts)
        if saved and is_alike and len(saved["units"]) == len(self.schedulers):
            self._units = list(saved["units"])

    def _create_schedulers(self, counts: Mapping[str, Any] | None) -> None:
        with _restoring_param_groups(self._optimizers, only_on_error=True):
            created, self.counts = self._call_creator(counts)
        # Schedulers that exist keep their identity, since callbacks may hold them.
        for old, new in zip(self.schedulers, created, strict=False):
            vars(old).update(vars(new))
        self.schedulers += created[len(self.schedulers) :]

    def _call_creator(self, counts: Mapping[str, Any] | None) -> tuple[list[Any], dict[str, Any]]:
        config = ConfigWithCounts(self._config, counts)
        with self._creating():
            created = self._build_schedulers(self._optimizers, config)
        for scheduler in (part for whole in created for part in _with_nested(whole)):
            for function in getattr(scheduler, "lr_lambdas", ()):
                config.read_counts_used_by(function)
        return created, config.close()

    def _sized_by_counts(self) -> list[bool]:
        """Returns for each scheduler whether the creator has sized it by the step counts.

        If there are several, it calls the creator again with other counts, and looks at which of
        them change.
        """
        if self.counts and len(self.schedulers) > 1:
            # If the comparison fails, as when the creator asserts its counts, all count as sized.
            with suppress(Exception), _restoring_param_groups(self._optimizers):
                factors = {"steps_per_epoch": 10, "total_steps": 100}
                larger = {key: count * factors[key] for key, count in self.counts.items()}
                config = ConfigWithCounts(self._config | larger, larger)
                with self._creating():
                    others = self._build_schedulers(self._optimizers, config)
                steps = [max(larger.values()) // 2**power for power in range(20)]
                pairs = zip(self.schedulers, others, strict=True)
                settings_of = partial(_comparable_settings, steps=steps)
                differ = [settings_of(own) != settings_of(other) for own, other in pairs]
                if any(differ):
                    return differ
        return [bool(self.counts)] * len(self.schedulers)

    def _current_units(self) -> list[str]:
        units, count = self._units, len(self.schedulers)
        if self._step_freq is None and units is not None and len(units) == count:
            return units
        return [self._step_freq or "epoch"] * count

    def _stepped_schedulers(self) -> Iterator[tuple[Any, str]]:
        """Yields the schedulers that `step` is responsible for, each with its unit."""
        for scheduler, unit in zip(self.schedulers, self._current_units(), strict=True):
            if unit != "manual" and not isinstance(scheduler, ReduceLROnPlateau):
                yield scheduler, unit

    def _plateau_schedulers(self) -> list[ReduceLROnPlateau]:
        if self._step_freq == "manual":
            return []
        return [each for each in self.schedulers if isinstance(each, ReduceLROnPlateau)]

    def _length(self, scheduler: Any, unit: str) -> int | None:
        """Returns how often the scheduler may be stepped in all, if there is a limit."""
        is_counted = unit == "batch" and "total_steps" not in self._config
        return _one_cycle_length(scheduler) or (
            self.counts.get("total_steps") if is_counted else None
        )

    def _steps_left(self, scheduler: Any, unit: str) -> int | None:
        length, position = self._length(scheduler, unit), _position(scheduler)
        return None if length is None or position is None else length - position

    def _too_short_error(
        self, scheduler: Any, unit: str, steps_left: int, needed: int | None
    ) -> ArgumentError:
        noun = "steps" if unit == "batch" else "epochs"
        if _position(scheduler) and "total_steps" in self.counts:
            remedy = "Put the steps of all calls together in config['total_steps'] from the start."
        else:
            remedy = "Size it for all of the training, as with total_steps=config['total_steps']."
        if unit == "batch" and not self.counts:
            remedy += " If it is sized in epochs, pass scheduler_step_freq='epoch'."
        return ArgumentError(
            f"The schedule ends before this fit does: {type(scheduler).__name__} is sized for "
            f"{self._length(scheduler, unit)} {noun} and has {max(0, steps_left)} left, and the "
            f"fit needs {needed or 'more'}. {remedy} To continue training these weights with a new "
            "schedule, save them and call load_weights."
        )

    def _check_not_stepped_twice(self, scheduler: Any) -> None:
        last_position = self._last_positions.get(id(scheduler))
        if last_position is not None and _position(scheduler) == last_position + 1:
            raise ArgumentError(
                f"{type(scheduler).__name__} would be stepped twice, because orca steps it after "
                "each batch, and so does a callback or the operator. Remove that call, or pass "
                "scheduler_step_freq='manual'."
            )


@contextmanager
def _restoring_param_groups(
    optimizers: Sequence[Optimizer], *, only_on_error: bool = False
) -> Iterator[None]:
    """Undoes the changes that creating a scheduler makes to the parameter groups' settings."""
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    originals = [
        {k: v if k == "params" else copy.deepcopy(v) for k, v in g.items()} for g in groups
    ]
    must_restore = True
    try:
        yield
        must_restore = not only_on_error
    finally:
        for group, settings in zip(groups, originals, strict=True) if must_restore else ():
            group.clear()
            group.update(settings)


def _with_nested(scheduler: Any) -> Iterator[Any]:
    """Yields the scheduler, and those inside a SequentialLR or a ChainedScheduler."""
    yield scheduler
    for inner in getattr(scheduler, "_schedulers", ()):
        yield from _with_nested(inner)


def _position(scheduler: Any) -> int | None:
    """Returns how often the scheduler has been stepped."""
    return next((x.last_epoch for x in _with_nested(scheduler) if hasattr(x, "last_epoch")), None)


def _one_cycle_length(scheduler: Any) -> int | None:
    """Returns the number of steps after which a OneCycleLR in the scheduler would raise."""
    if isinstance(scheduler, OneCycleLR):
        return scheduler.total_steps
    lengths = [_one_cycle_length(inner) for inner in getattr(scheduler, "_schedulers", ())]
    if isinstance(scheduler, SequentialLR):
        return lengths[-1] and [0, *scheduler._milestones][-1] + lengths[-1]
    return min(filter(None, lengths), default=None)


def _is_per_step_class(scheduler: Any) -> bool:
    return any(isinstance(part, OneCycleLR | CyclicLR) for part in _with_nested(scheduler))


def _is_sized_in_steps(scheduler: Any, fit: FitLength) -> bool:
    """Returns whether the scheduler's class is meant for steps, and it is not sized in epochs."""
    if (length := _one_cycle_length(scheduler)) is None:
        return _is_per_step_class(scheduler)
    steps_left = length - (_position(scheduler) or 0)
    if fit.steps is not None and steps_left >= fit.steps:
        return True
    # A length just short of the steps is taken for a miscount, which `check_length` reports.
    is_far_too_short = 2 * length <= (fit.steps_per_epoch or 0)
    return not (
        steps_left in (fit.epochs, fit.epochs + 1) or (is_far_too_short and steps_left > fit.epochs)
    )


def _comparable_settings(scheduler: Any, steps: Sequence[int]) -> list[Any]:
    """Returns a scheduler's settings in a comparable form, with functions called on `steps`."""
    settings: list[Any] = []
    for part in _with_nested(scheduler):
        for name, value in vars(part).items():
            if name == "lr_lambdas":
                settings += (_value_at(function, step) for function in value for step in steps)
            elif inspect.isfunction(value):
                captured = inspect.getclosurevars(value).nonlocals.values()
                settings += (number for number in captured if isinstance(number, Real))
            elif name not in (*_RATE_ATTRIBUTES, "_schedulers"):
                text = repr(value)
                if " at 0x" not in text:  # An address would differ between any two objects.
                    settings.append(text)
    return settings


def _value_at(function: Callable[[int], Any], step: int) -> str:
    try:
        return repr(function(step))
    except (ArithmeticError, LookupError, ValueError) as error:  # The step may be past the end.
        return type(error).__name__
