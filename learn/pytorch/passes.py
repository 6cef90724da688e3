"""One pass over the data, as an iterator of batches. Taking the next ends the step of the last.

So whoever does a step's work, the main callback or an operator's own `for`, drives the same loop.
"""

from __future__ import annotations

import numbers
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from learn.data.batches import Share
from learn.data.plan import derive_seed
from learn.distributed.channel import Progress
from learn.distributed.global_batch import RowOrder
from learn.errors import ArgumentError
from learn.pytorch.data.rows import Weighted
from learn.pytorch.losses.wrapper import Step
from learn.pytorch.metrics.meters import Meter

if TYPE_CHECKING:
    from learn.pytorch.loop import Loop

# Yields a batch, and is sent True if that is the last that the taker wants.
Batches = Generator[Any, bool | None, None]
Report = tuple[float, dict[str, Any]]  # a worker's rows, and what its operator says of them


class Pass(Iterator[Any]):
    def __init__(self, loop: Loop, meter: Meter, steps: int | None, order: RowOrder | None) -> None:
        """`order` is None if the workers need not take each step together."""
        self.loop, self.meter, self._length = loop, meter, steps
        self._runner, self._hooks = loop.runner, loop.options.callbacks
        self._order, self._seed = order, derive_seed(loop.runner._seed, loop.runner.epochs)
        self._batches, self._is_open = self._steps(), False
        self._given: dict[str, Any] = {}  # the totals that the operator was given

    def _steps(self) -> Batches:
        raise NotImplementedError

    def __next__(self) -> Any:
        self._is_open = False
        batch = next(self._batches)
        self._is_open = True
        return batch

    def __len__(self) -> int:
        if self._length is None:
            raise TypeError("The data creator's iterable has no length that all workers share.")
        return self._length

    def finish(self) -> None:
        """Ends the step of a taker that has left early."""
        if self._is_open:
            self._is_open = False
            with suppress(StopIteration):
                self._batches.send(True)

    @contextmanager
    def _running(self) -> Iterator[None]:
        self._runner._pass = self
        try:
            with closing(self._batches):
                yield
                self.finish()
        finally:
            self._runner._pass = None

    def _begin_step(self, share: Share[Any]) -> Any:
        batch, weights = share.batch if isinstance(share.batch, Weighted) else (share.batch, None)
        seed = self._seed + self._runner.batch_idx * self._runner._step_options.accumulate_steps
        self._runner._begin_step(Step(share.rows, weights, self._order, seed))
        return batch

    def _check_weights_were_used(self) -> None:
        if not self._runner._step.weights_were_used:
            raise ArgumentError(
                "weight_col had no effect, since the MainCallback or the operator computes its own "
                "loss. Call criterion there, or multiply the rows' losses by sample_weight."
            )

    def _show_progress(self, loss: str, epoch: int | None) -> None:
        meter = self.meter
        if self.loop.pace.is_due() or meter.steps == self._length:
            value = meter.means[loss].value if loss in meter.means else None
            progress = Progress(
                epoch=epoch,
                epochs=self._runner.num_epochs,
                step=meter.steps,
                steps=self._length,
                rows=meter.rows * self._runner.size,
                loss=value,
            )
            self._runner._channel.send(progress)

    def _report_of(self, hook: str, returned: Any) -> Report:
        """What the operator's hook has added to the totals, or changed in them."""
        own = as_dict(hook, returned)
        own = {k: v for k, v in own.items() if k not in self._given or self._given[k] is not v}
        own = {
            name: v.item() if torch.is_tensor(v) and _is_number(v) else v for name, v in own.items()
        }
        rows = own.pop("num_samples", self.meter.rows)
        return (float(rows) if self.meter.rows else 0.0), own


def as_dict(hook: str, returned: Any) -> dict[str, Any]:
    if not isinstance(returned, Mapping | None):
        raise ArgumentError(
            f"The operator's {hook} must return a dict of statistics, and returned a "
            f"{type(returned).__name__}."
        )
    return dict(returned or {})


def merged_reports(reports: Sequence[Report]) -> dict[str, Any]:
    """Numbers are means over the rows. Of anything else, the first worker's is taken."""
    merged = {}
    for name in dict.fromkeys(name for rows, own in reports if rows for name in own):
        weights, values = zip(*((n, own[name]) for n, own in reports if n and name in own))  # noqa: B905
        differ = all(map(_is_number, values)) and len(set(map(float, values))) > 1
        merged[name] = np.average([*map(float, values)], 0, weights).item() if differ else values[0]
    return merged


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) or (torch.is_tensor(value) and value.numel() == 1)
