"""Keeps the workers' copies of a model the same."""

import warnings
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import nn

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
    """Gives all rank 0's weights if their `checksums` differ, as in rounding on unlike CPUs."""
    if all(own == sums[0] for own in sums):
        return
    share(parameters, strategy)
    if not np.allclose(sums, sums[0], rtol=1e-4):
        warnings.warn(
            "The workers' weights drifted apart in this epoch, and rank 0's were kept. "
            "Something changes them from a worker's own rows, such as Embedding(max_norm=) "
            "or a callback. Use one worker for the single-process result.",
            stacklevel=1,
        )
