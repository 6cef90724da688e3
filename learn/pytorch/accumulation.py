"""A step that is run in parts, so that only one part's activations are held at a time."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from learn.errors import ArgumentError
from learn.pytorch import tensors
from learn.pytorch.callbacks import MainCallback
from learn.pytorch.exchange import GradientExchange
from learn.pytorch.meters import Mean, Timers
from learn.pytorch.passes import guards

if TYPE_CHECKING:
    from learn.pytorch.runner import TorchRunner


def accumulate(
    runner: TorchRunner, main: MainCallback, exchange: GradientExchange, timers: Timers
) -> None:
    """Leaves the runner as one forward and backward pass over its whole batch would."""
    batch, whole = runner.batch, runner._step
    rows = max(1, whole.rows)  # a filler is run too, since it must reach the exchange
    count = min(rows, runner._recipe.accumulate_steps)
    loss, outputs, unit = Mean(), [], 0.0
    for optimizer in runner.optimizers:
        optimizer.zero_grad()
    with exchange.accumulating():
        for start, stop in pairwise(rows * number // count for number in range(count + 1)):
            part = slice(start, stop)
            weights = None if whole.weights is None else whole.weights[part]
            runner._begin_step(min(whole.rows, stop - start), weights)
            runner.batch, step = batch if count == 1 else _part(batch, part, rows), runner._step
            with guards(runner.models, stop - start):
                with timers("fwd"):
                    main.on_train_forward(runner)
                if runner.loss is None:
                    raise ArgumentError("The forward hook must leave the loss in runner.loss.")
                # A guess at the whole denominator, which keeps half precision in its range.
                unit = unit or step.weight * count
                with timers("bwd"):
                    share = 1.0 if step.is_sum else step.weight / (unit or 1)
                    runner.scaler.scale(runner.loss * share).backward()
            loss.add(runner.loss.item(), step.weight, step.is_sum)
            outputs.append(tensors.mapped(_detached, (runner.output, runner.target)))
        whole.denominator, whole.is_sum = loss.weight, step.is_sum
        whole.weights_were_used, runner._step = step.weights_were_used, whole
        if not whole.is_sum and loss.weight != unit:
            for parameter in runner._parameters():
                if parameter.grad is not None:
                    parameter.grad.mul_(unit / loss.weight)
    runner._apply_gradients()
    runner.loss = torch.tensor(loss.value if loss.weight else 0.0, device=runner.device)
    runner.batch, (runner.output, runner.target) = batch, _joined(outputs)


def _part(nest: Any, part: slice, rows: int) -> Any:
    if isinstance(nest, torch.Tensor | np.ndarray):
        if nest.ndim and len(nest) != rows:
            raise ArgumentError(
                f"accumulate_steps cuts a batch along its first axis, but this one of {rows} rows "
                f"holds a tensor of the shape {tuple(nest.shape)}. Put the rows first."
            )
        return nest[part] if nest.ndim else nest
    if isinstance(nest, Mapping):
        return {key: _part(member, part, rows) for key, member in nest.items()}
    if not isinstance(nest, list | tuple):
        return nest
    if len(nest) == rows and next(tensors.leaves(nest), None) is None:  # such as the rows' texts
        return nest[part]
    return getattr(nest, "_make", type(nest))([_part(member, part, rows) for member in nest])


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
