"""Makes a runner's learning rate schedulers, and decides when each of them is stepped."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from numbers import Real
from typing import TYPE_CHECKING, Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import CyclicLR, OneCycleLR, ReduceLROnPlateau, SequentialLR

from learn.errors import ArgumentError
from learn.pytorch.optim.step_counts import ConfigWithCounts, NotCountedYet, UncountableError

if TYPE_CHECKING:
    from learn.pytorch.options import Options
    from learn.pytorch.spec import TorchSpec

# A scheduler's attributes that hold rates, which an earlier one on the same optimizer changes.
_RATES = ("optimizer", "base_lrs", "_last_lr")


@dataclass(frozen=True)
class FitLength:
    """How much a call of fit trains, or has left to train."""

    epochs: int
    steps: int | None  # None if the data cannot be counted
    steps_per_epoch: int | None

    def of(self, unit: str) -> int | None:
        return self.steps if unit == "batch" else self.epochs


def length_of(options: Options, steps_per_epoch: int | None) -> FitLength:
    if (steps := options.max_steps) is not None:
        return FitLength(-(-steps // (steps_per_epoch or steps)), steps, steps_per_epoch)
    return FitLength(
        options.epochs, steps_per_epoch and steps_per_epoch * options.epochs, steps_per_epoch
    )


class Schedule:
    """Holds the schedulers. A scheduler's unit, "batch" or "epoch", says how often it is stepped.

    A creator that reads `steps_per_epoch` or `total_steps` is put off until a fit has counted them.
    The first fit settles the counts and the units, which are then saved with the schedulers.
    """

    def __init__(
        self,
        spec: TorchSpec,
        optimizers: Sequence[Optimizer],
        creating: Callable[[], AbstractContextManager[Any]],
    ) -> None:
        """`creating` gives the context in which the user's creators run."""
        self._spec, self._optimizers, self._creating = spec, list(optimizers), creating
        self.schedulers: list[Any] = []
        self.is_put_off = False
        self.counts: dict[str, Any] = {}  # those that the creator has read
        self._units: list[str] | None = None  # unless scheduler_step_freq says otherwise
        self._due = "epoch"
        self._left_at: dict[int, int | None] = {}  # positions after this epoch's last step
        if optimizers:
            try:
                self._make(None)
            except NotCountedYet:
                self.is_put_off = True

    def begin(self, length: FitLength) -> None:
        """Makes the schedulers that were put off, and chooses the units, unless a fit has."""
        if self._units is not None or length.steps == 0 or not length.epochs:
            return
        if self.is_put_off:
            counts = {"steps_per_epoch": length.steps_per_epoch, "total_steps": length.steps}
            own = self._spec.config.get("steps_per_epoch")
            if length.steps is None and isinstance(own, int):
                counts["total_steps"] = own * length.epochs
            self.size(counts)
        self._units = [
            "batch" if is_sized or _is_for_steps(scheduler, length) else "epoch"
            for scheduler, is_sized in zip(self.schedulers, self._sized_by_counts(), strict=True)
        ]

    def size(self, counts: Mapping[str, Any]) -> None:
        """Calls the creator that was put off. A count that is missing or None is unknown."""
        self._make(counts)
        self.is_put_off = False

    def refuse_overrun(self, left: FitLength, *, may_end_early: bool) -> None:
        """Raises before training if a schedule would end before the fit does."""
        for scheduler, unit in self._stepped():
            room = self._room(scheduler, unit)
            needed = 1 if may_end_early else left.of(unit) or 1
            if room is not None and room < needed:
                raise self._overrun(scheduler, unit, room, left.of(unit))

    def adjust(self, unit: str, hook: Callable[[], None]) -> None:
        """Called after each step and each epoch. Calls `on_lr_adjust` if a scheduler is due."""
        units = self._present_units() or [self._spec.scheduler_step or "epoch"]
        if unit == "epoch":
            self._left_at.clear()
        if any((own == "batch") == (unit == "batch") for own in units):
            self._due = unit
            hook()

    def step(self) -> None:
        """Steps the schedulers that are due. It is what the stock `on_lr_adjust` does."""
        for scheduler, unit in self._stepped():
            if unit != self._due:
                continue
            if unit == "batch" and self._spec.scheduler_step is None:
                self._refuse_second_stepper(scheduler)
            if (room := self._room(scheduler, unit)) is not None and room < 1:
                raise self._overrun(scheduler, unit, room, None)
            scheduler.step()
            if unit == "batch":
                self._left_at[id(scheduler)] = _position(scheduler)

    def state_dict(self) -> dict[str, Any] | None:
        """Returns None for schedulers that are stepped by epoch whatever the fit."""
        is_open = self.counts or any(map(_is_made_for_steps, self.schedulers))
        return {"counts": self.counts, "units": self._units} if is_open and self._units else None

    def restore(self, saved: Mapping[str, Any] | None, *, has_schedulers: bool) -> None:
        """Takes what `state_dict` gave. It comes before the optimizers' and schedulers' states."""
        counts = saved["counts"] if saved else {}
        if has_schedulers and (self.is_put_off or (counts and self.counts not in ({}, counts))):
            with suppress(UncountableError):  # the file is of another scheduler, so fit refuses
                self.size(counts)
        # The units of a schedule that another kind of creator made say nothing about this one.
        is_alike = saved is not None and bool(counts) == bool(self.counts)
        if saved and is_alike and len(saved["units"]) == len(self.schedulers):
            self._units = list(saved["units"])

    def _make(self, counts: Mapping[str, Any] | None) -> None:
        with _keeping_settings(self._optimizers, only_on_error=True):
            made, self.counts = self._create(counts)
        # Schedulers that exist keep their identity, since callbacks may hold them.
        for old, new in zip(self.schedulers, made, strict=False):
            vars(old).update(vars(new))
        self.schedulers += made[len(self.schedulers) :]

    def _create(self, counts: Mapping[str, Any] | None) -> tuple[list[Any], dict[str, Any]]:
        config = ConfigWithCounts(self._spec.config, counts)
        with self._creating():
            made = self._spec.build_schedulers(self._optimizers, config)
        for scheduler in (part for whole in made for part in _parts(whole)):
            for function in getattr(scheduler, "lr_lambdas", ()):
                config.read_for(function)
        return made, config.close()

    def _sized_by_counts(self) -> list[bool]:
        """Returns for each scheduler whether the creator has sized it by the counts.

        Of several, those are that come out otherwise when the creator is given other counts.
        """
        if self.counts and len(self.schedulers) > 1:
            # Without the comparison, as when the creator insists on its counts, all of them are.
            with suppress(Exception), _keeping_settings(self._optimizers):
                factors = {"steps_per_epoch": 10, "total_steps": 100}
                larger = {key: count * factors[key] for key, count in self.counts.items()}
                config = ConfigWithCounts(self._spec.config | larger, larger)
                with self._creating():
                    others = self._spec.build_schedulers(self._optimizers, config)
                steps = [max(larger.values()) // 2**power for power in range(20)]
                pairs = zip(self.schedulers, others, strict=True)
                if any(differ := [_shape(a, steps) != _shape(b, steps) for a, b in pairs]):
                    return differ
        return [bool(self.counts)] * len(self.schedulers)

    def _present_units(self) -> list[str]:
        chosen = self._spec.scheduler_step
        if chosen is None and self._units is not None and len(self._units) == len(self.schedulers):
            return self._units
        return [chosen or "epoch"] * len(self.schedulers)

    def _stepped(self) -> Iterator[tuple[Any, str]]:
        for scheduler, unit in zip(self.schedulers, self._present_units(), strict=True):
            if unit != "manual" and not isinstance(scheduler, ReduceLROnPlateau):
                yield scheduler, unit

    def _length(self, scheduler: Any, unit: str) -> int | None:
        """Returns how often the scheduler may be stepped in all, if there is a limit."""
        is_counted = unit == "batch" and "total_steps" not in self._spec.config
        return _own_length(scheduler) or (self.counts.get("total_steps") if is_counted else None)

    def _room(self, scheduler: Any, unit: str) -> int | None:
        length, position = self._length(scheduler, unit), _position(scheduler)
        return None if length is None or position is None else length - position

    def _overrun(self, scheduler: Any, unit: str, room: int, needed: int | None) -> ArgumentError:
        noun = "steps" if unit == "batch" else "epochs"
        if _position(scheduler) and "total_steps" in self.counts:
            remedy = "Put the steps of all calls together in config['total_steps'] from the start."
        else:
            remedy = "Size it for all of the training, as with total_steps=config['total_steps']."
        if unit == "batch" and not self.counts:
            remedy += " If it is sized in epochs, pass scheduler_step_freq='epoch'."
        return ArgumentError(
            f"The schedule ends before this fit does: {type(scheduler).__name__} is sized for "
            f"{self._length(scheduler, unit)} {noun} and has {max(0, room)} left, and the fit "
            f"needs {needed or 'more'}. {remedy} To train these weights on under a new schedule, "
            "save them and call load_weights."
        )

    def _refuse_second_stepper(self, scheduler: Any) -> None:
        left_at = self._left_at.get(id(scheduler))
        if left_at is not None and _position(scheduler) == left_at + 1:
            raise ArgumentError(
                f"{type(scheduler).__name__} is stepped after each step for you, and a callback or "
                "the operator steps it too. Remove that call, or pass scheduler_step_freq='manual'."
            )


@contextmanager
def _keeping_settings(
    optimizers: Sequence[Optimizer], *, only_on_error: bool = False
) -> Iterator[None]:
    """Undoes what making a scheduler does to the rates and momenta of the parameter groups."""
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    found = [{k: v if k == "params" else copy.deepcopy(v) for k, v in g.items()} for g in groups]
    undoes = True
    try:
        yield
        undoes = not only_on_error
    finally:
        for group, settings in zip(groups, found, strict=True) if undoes else ():
            group.clear()
            group.update(settings)


def _parts(scheduler: Any) -> Iterator[Any]:
    """Yields the scheduler, and those inside a SequentialLR or a ChainedScheduler."""
    yield scheduler
    for inner in getattr(scheduler, "_schedulers", ()):
        yield from _parts(inner)


def _position(scheduler: Any) -> int | None:
    """Returns how often the scheduler has been stepped."""
    return next((x.last_epoch for x in _parts(scheduler) if hasattr(x, "last_epoch")), None)


def _own_length(scheduler: Any) -> int | None:
    """Returns the number of steps after which a OneCycleLR in the scheduler would raise."""
    if isinstance(scheduler, OneCycleLR):
        return scheduler.total_steps
    lengths = [_own_length(inner) for inner in getattr(scheduler, "_schedulers", ())]
    if isinstance(scheduler, SequentialLR):
        return lengths[-1] and [0, *scheduler._milestones][-1] + lengths[-1]
    return min(filter(None, lengths), default=None)


def _is_made_for_steps(scheduler: Any) -> bool:
    return any(isinstance(part, OneCycleLR | CyclicLR) for part in _parts(scheduler))


def _is_for_steps(scheduler: Any, fit: FitLength) -> bool:
    """Returns whether the scheduler is made for steps, and the user has not sized it in epochs."""
    if (length := _own_length(scheduler)) is None:
        return _is_made_for_steps(scheduler)
    room = length - (_position(scheduler) or 0)
    if fit.steps is not None and room >= fit.steps:
        return True
    # One that merely falls short of the steps is a miscount, which `refuse_overrun` reports.
    is_far_too_short = 2 * length <= (fit.steps_per_epoch or 0)
    return not (room in (fit.epochs, fit.epochs + 1) or (is_far_too_short and room > fit.epochs))


def _shape(scheduler: Any, steps: Sequence[int]) -> list[Any]:
    """Returns a scheduler's settings in a form to compare, with its functions at these steps."""
    shape: list[Any] = []
    for part in _parts(scheduler):
        for name, value in vars(part).items():
            if name == "lr_lambdas":
                shape += (_value_at(function, step) for function in value for step in steps)
            elif inspect.isfunction(value):
                held = inspect.getclosurevars(value).nonlocals.values()
                shape += (number for number in held if isinstance(number, Real))
            elif name not in (*_RATES, "_schedulers") and " at 0x" not in (text := repr(value)):
                shape.append(text)
    return shape


def _value_at(function: Callable[[int], Any], step: int) -> str:
    try:
        return repr(function(step))
    except (ArithmeticError, LookupError, ValueError) as error:  # it may be far beyond the end
        return type(error).__name__
