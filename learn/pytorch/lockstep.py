"""Keeps the workers' copies of a model the same."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import nn

from learn.errors import ArgumentError
from learn.pytorch.strategies import Strategy


@torch.no_grad()
def share(values: Iterable[torch.Tensor], strategy: Strategy) -> None:
    """Gives every worker rank 0's values."""
    if strategy.seat.size == 1:
        return
    for tensor in dict.fromkeys(values):
        if not nn.parameter.is_lazy(tensor) and not tensor.is_sparse and tensor.numel():
            shared = tensor.detach().contiguous()
            strategy.broadcast_(shared)
            tensor.copy_(shared)


def share_buffers(models: Iterable[nn.Module], strategy: Strategy) -> None:
    share((buffer for model in models for buffer in model.buffers()), strategy)


@torch.no_grad()
def checksums(parameters: Iterable[torch.Tensor], strategy: Strategy) -> list[float]:
    if strategy.seat.size == 1:  # there is nobody to compare them with
        return []
    present = (p for p in parameters if not nn.parameter.is_lazy(p))
    return [p.abs().sum(dtype=torch.float64).nan_to_num().item() for p in present]


def realign(
    parameters: Iterable[torch.Tensor], sums: Sequence[list[float]], strategy: Strategy
) -> None:
    """Gives all workers rank 0's weights if their `checksums` differ only by rounding.

    That happens on unlike CPUs. A larger difference is an error on every worker.
    """
    if all(own == sums[0] for own in sums):
        return
    if not np.allclose(sums, sums[0], rtol=1e-4):
        raise ArgumentError(
            "The workers' weights drifted apart in this epoch. Something changes them from a "
            "worker's own rows or random numbers, such as Embedding(max_norm=) or a callback. "
            "Make that change alike on every worker, such as to all rows of the table after each "
            "step, or use one worker."
        )
    share(parameters, strategy)
