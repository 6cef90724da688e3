"""A step that is run in parts, so that only one part's activations are held at a time."""

from __future__ import annotations

from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from learn.distributed.global_batch import RowOrder, split_for_accumulation
from learn.errors import ArgumentError
from learn.pytorch.callbacks import MainCallback
from learn.pytorch.data import tensors
from learn.pytorch.distributed.exchange import GradientExchange
from learn.pytorch.losses.wrapper import Step
from learn.pytorch.metrics.meters import Mean, Timers

if TYPE_CHECKING:
    from learn.pytorch.runner import TorchRunner


def accumulate(
    runner: TorchRunner, main: MainCallback, exchange: GradientExchange, timers: Timers
) -> None:
    """Leaves the runner as one forward and backward pass over its whole batch would."""
    batch, whole = runner.batch, runner._step
    parts, loss, unit = _parts(runner), Mean(), 0.0
    outputs: list[Any] = []
    is_cut = len(parts) > 1 and whole.rows > 1
    for optimizer in runner.optimizers:
        optimizer.zero_grad()
    with exchange.accumulating():
        for number, (part, order) in enumerate(parts):
            rows = part.stop - part.start
            part = part if rows else slice(1)  # a filler, which must reach the collectives
            weights = None if whole.weights is None else whole.weights[part]
            step = Step(rows, weights, order, whole.seed + number)
            runner._begin_step(step)
            runner.batch = _part(batch, part, whole.rows) if is_cut else batch
            with runner._working_on(step), exchange.dropping_gradients(not rows):
                with timers("fwd"):
                    main.on_train_forward(runner)
                if runner.loss is None:
                    raise ArgumentError("The forward hook must leave the loss in runner.loss.")
                # A guess at the whole denominator, which keeps half precision in its range.
                guess = 1.0 if step.is_sum else step.gradient_weight * len(parts)
                step.unit = unit = unit or guess
                with timers("bwd"):
                    runner.scaler.scale(runner.loss * (step.weight / (unit or 1))).backward()
            loss.add(runner.loss.item(), step.weight, step.is_sum)
            whole.shares_statistics |= step.shares_statistics
            if rows or not (whole.rows or outputs):
                outputs.append(tensors.mapped(_detached, (runner.output, runner.target)))
        whole.denominator, whole.is_sum = loss.weight, step.is_sum
        whole.weights_were_used, runner._step = step.weights_were_used, whole
        if whole.gradient_weight not in (0.0, unit):
            for parameter in runner._parameters():
                if parameter.grad is not None:
                    parameter.grad.mul_(unit / whole.gradient_weight)
    runner.loss = torch.tensor(
        loss.value if loss.weight else 0.0, dtype=runner.loss.dtype, device=runner.device
    )
    runner.batch, (runner.output, runner.target) = batch, _joined(outputs)


def _parts(runner: TorchRunner) -> list[tuple[slice, RowOrder | None]]:
    """Returns this worker's rows in each part, and how they stand among the other workers'."""
    whole, steps = runner._step, runner._step_options.accumulate_steps
    if whole.order is not None and runner._needs_global_batch(training=True):
        counts = np.zeros(runner.size, np.int64)
        counts[runner.rank] = whole.rows
        runner._strategy.all_reduce_array(counts)
        return [
            *split_for_accumulation(
                counts.tolist(), whole.order, runner.rank, runner._batch_size, steps
            )
        ]
    # Rows do not affect each other, so each worker may cut its share as it likes.
    count = min(max(1, whole.rows), steps)
    cuts = pairwise(whole.rows * number // count for number in range(count + 1))
    return [(slice(start, stop), None) for start, stop in cuts]


def _part(batch: Any, part: slice, rows: int) -> Any:
    for leaf in tensors.leaves(batch):
        if leaf.ndim and len(leaf) != rows:
            raise ArgumentError(
                f"accumulate_steps cuts a batch along its first axis, but this one of {rows} rows "
                f"holds a tensor of the shape {tuple(leaf.shape)}. Put the rows first."
            )
    return tensors.rows_of(batch, part, rows)


def _detached(leaf: Any) -> Any:
    return leaf.detach() if isinstance(leaf, torch.Tensor) else leaf


def _joined(parts: list[Any]) -> Any:
    """For the hooks that follow. What cannot be joined is the last part's."""
    columns = iter(zip(*map(tensors.leaves, parts), strict=False))

    def joined(last: Any) -> Any:
        column = next(columns, ())
        fits = all(torch.is_tensor(x) and x.ndim and x.shape[1:] == last.shape[1:] for x in column)
        return torch.cat(column) if column and fits else last

    return tensors.mapped(joined, parts[-1])
