"""Gives a loss the outputs and labels of the whole global batch, on every worker."""

from numbers import Number
from typing import Any

import numpy as np
import torch

# Private, but it is where libraries register their output classes, which it then keeps.
from torch.utils._pytree import tree_flatten, tree_unflatten

from learn.distributed.global_batch import GlobalRows, RowOrder, gather_rows, refusal
from learn.pytorch import tensors
from learn.pytorch.strategies import Strategy


def gather_batch(nest: Any, rows: int, order: RowOrder, strategy: Strategy) -> Any:
    """Returns the same nest with the rows of all workers. All ranks must call it together.

    Every worker then computes the same loss, and the gradient exchange takes the mean of their
    gradients, weighted by rows. So whatever the loss reads directly, such as its own parameters,
    counts once. Each row's gradient reaches one worker only, and is scaled up to make up for that.
    """
    leaves, structure = tree_flatten(nest, is_leaf=_is_plain_column)
    for leaf in leaves:
        if not (_has_rows(leaf) or isinstance(leaf, str | Number | None)):
            raise refusal(f"a {type(leaf).__name__} cannot be joined as tensors are")
    arrays = [_to_array(leaf) for leaf in leaves if _has_rows(leaf)]
    form = tuple(repr(leaf) for leaf in leaves if not _has_rows(leaf)), _keys(structure)
    seat = strategy.seat
    batch = gather_rows(arrays, rows, order, seat.rank, seat.size, strategy.gather_arrays, form)
    joined = iter(batch.arrays)
    leaves = [_like(x, next(joined), batch, rows) if _has_rows(x) else x for x in leaves]
    return tree_unflatten(leaves, structure)


def _is_plain_column(value: Any) -> bool:
    """A collate function may keep a label, such as each row's text, in a list or a tuple."""
    kinds = {list: str | Number, tuple: str}.get(type(value))
    return bool(kinds and value and all(isinstance(item, kinds) for item in value))


def _has_rows(leaf: Any) -> bool:
    return isinstance(leaf, torch.Tensor | np.ndarray | list | tuple)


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
