"""Gives a loss the outputs and labels of the whole global batch, on every worker."""

from numbers import Number
from typing import Any

import numpy as np
import torch

# Private, but it is where libraries register their output classes, which it then keeps.
from torch.utils._pytree import tree_flatten, tree_unflatten

from learn.distributed.global_batch import GlobalRows, RowOrder, gather_rows, global_batch_error
from learn.pytorch.data import tensors
from learn.pytorch.strategy import Strategy

_WITH_ROWS = (torch.Tensor, np.ndarray, list, tuple)


def gather_batch(nest: tuple[Any, ...], rows: int, order: RowOrder, strategy: Strategy) -> Any:
    """Returns the same nest with the rows of all workers. All ranks must call it together.

    Every worker then computes the same loss, and the gradient exchange takes the mean of their
    gradients, weighted by rows. So whatever the loss reads directly, such as its own parameters,
    counts once. Each row's gradient reaches one worker only, and is scaled up to make up for that.
    """
    is_flat = all(member is None or type(member) is torch.Tensor for member in nest)
    leaves, structure = (list(nest), None) if is_flat else tree_flatten(nest, _is_plain_column)
    places = [place for place, leaf in enumerate(leaves) if isinstance(leaf, _WITH_ROWS)]
    others = [leaf for leaf in leaves if not isinstance(leaf, _WITH_ROWS)]
    for other in others:
        if not (other is None or isinstance(other, str | Number)):
            raise global_batch_error(f"a {type(other).__name__} cannot be joined as tensors are")
    arrays = [_to_array(leaves[place]) for place in places]
    form, worker_info = repr(others) + ("" if is_flat else _keys(structure)), strategy.worker_info
    batch = gather_rows(
        arrays, rows, order, worker_info.rank, worker_info.size, strategy.all_gather_arrays, form
    )
    for place, joined in zip(places, batch.arrays, strict=True):
        leaves[place] = _like(leaves[place], joined, batch, rows)
    return leaves if structure is None else tree_unflatten(leaves, structure)


def _is_plain_column(value: Any) -> bool:
    """A collate function may keep a label, such as each row's text, in a list or a tuple."""
    kinds = (str, Number) if type(value) is list else (str,)
    is_sequence = type(value) in (list, tuple) and len(value) > 0
    return is_sequence and all(isinstance(item, kinds) for item in value)


def _keys(structure: Any) -> str:
    """Returns the keys of the nest's dicts, since their order decides that of the arrays."""
    own = repr(structure.context) if isinstance(structure.context, list) else ""
    return own + "".join(_keys(structure.child(n)) for n in range(structure.num_children))


def _to_array(leaf: Any) -> np.ndarray:
    return np.array(leaf, object) if isinstance(leaf, list | tuple) else tensors.to_numpy(leaf)


def _like(own: Any, joined: np.ndarray, batch: GlobalRows, rows: int) -> Any:
    if not isinstance(own, torch.Tensor):
        return type(own)(joined) if isinstance(own, list | tuple) else joined
    if own.requires_grad:
        return _AllRows.apply(own, joined, batch.own, batch.rows / rows if rows else 0.0)
    return torch.from_numpy(joined).to(own.device, own.dtype)


class _AllRows(torch.autograd.Function):
    """Turns a worker's output into the global batch's, and sends back its own rows' gradient."""

    @staticmethod
    def forward(
        ctx: Any, own: torch.Tensor, joined: np.ndarray, place: slice, scale: float
    ) -> torch.Tensor:
        ctx.shape, ctx.place, ctx.scale = own.shape, place, scale
        return torch.from_numpy(joined).to(own.device, own.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None, None]:
        if not ctx.scale:  # a filler
            return gradient.new_zeros(ctx.shape), None, None, None
        return (gradient[ctx.place] * ctx.scale).reshape(ctx.shape), None, None, None
