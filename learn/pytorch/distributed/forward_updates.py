"""Makes what stock layers change in their forward pass the same on every worker.

`Embedding(max_norm=)` renormalises the rows that it looks up, and InstanceNorm may keep running
statistics. During a fit, their functions in `torch.nn.functional` are replaced, so that the user's
layers stay as they are.
"""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torch.nn.modules.instancenorm import _InstanceNorm

from learn.errors import ArgumentError
from learn.pytorch.distributed.layer_sum import sum_in_layer
from learn.pytorch.strategy import Strategy

_STOCK = {
    name: getattr(functional, name) for name in ("embedding", "embedding_bag", "instance_norm")
}
_SIGNATURES = {name: inspect.signature(function) for name, function in _STOCK.items()}


def has_spectral_norm(layer: nn.Module) -> bool:
    """Returns whether the layer's buffers are the vectors of either of torch's spectral norms."""
    kinds = {type(thing).__name__ for thing in (layer, *layer._forward_pre_hooks.values())}
    return not kinds.isdisjoint(("_SpectralNorm", "SpectralNorm"))


@contextmanager
def keeping_tables(models: Sequence[nn.Module]) -> Iterator[None]:
    """Undoes the renormalising, for a call that must leave the model as it found it."""
    found = [(table, table.detach().clone()) for table in _tables(models)]
    try:
        yield
    finally:
        for table, values in found:
            table.detach().copy_(values)


class ForwardUpdates:
    def __init__(self, strategy: Strategy, shares_statistics: bool) -> None:
        self._strategy, self._shares_statistics = strategy, shares_statistics
        self._tables: list[torch.Tensor] = []
        self._norms: list[_InstanceNorm] = []
        self._has_spectral_norm = False
        self._rows: int | None = None  # of this worker, while all work on one batch together
        # For each table, the rows that this worker alone has looked up, such as in a callback.
        self._unshared: dict[torch.Tensor, torch.Tensor] = {}

    @property
    def has_collectives(self) -> bool:
        return bool(self._tables or self._norms)

    def needs_global_batch(self, training: bool) -> bool:
        """Returns whether all workers must run the model equally often, on the same batches."""
        return bool(self._tables) or (training and (bool(self._norms) or self._has_spectral_norm))

    @contextmanager
    def installed(self, models: Sequence[nn.Module]) -> Iterator[None]:
        """Held round a call of fit or evaluate."""
        layers = [layer for model in models for layer in model.modules()]
        norms = (x for x in layers if isinstance(x, _InstanceNorm) and x.track_running_stats)
        self._tables, self._norms = _tables(models), [*norms] if self._shares_statistics else []
        self._has_spectral_norm = any(map(has_spectral_norm, layers))
        names = ["embedding", "embedding_bag"] * bool(self._tables)
        names += ["instance_norm"] * bool(self._norms)
        try:
            for name in names if self._strategy.worker_info.size > 1 else ():
                setattr(functional, name, self._replacements[name])
            yield
        finally:
            for name in names:
                setattr(functional, name, _STOCK[name])

    @contextmanager
    def applied(self, rows: int, in_lockstep: bool) -> Iterator[None]:
        """Held round the work on a share. It synchronises only if all workers are `in_lockstep`."""
        found, self._rows = self._rows, rows if in_lockstep else None
        try:
            yield
        finally:
            self._rows = found

    def share_rows(self) -> None:
        """Gives all workers the rows that any has renormalised on its own. It is a collective."""
        if not self._tables or self._strategy.worker_info.size == 1:
            return
        own = {}
        for number, table in enumerate(self._tables):
            if table in self._unshared:
                rows = self._unshared.pop(table).nonzero()[:, 0]
                own[number] = rows.cpu(), table.detach()[rows].cpu()
        for changed in self._strategy.gather(own):
            for number, (rows, values) in changed.items():
                table = self._tables[number].data  # a graph may hold it, and must stay valid
                table[rows.to(table.device)] = values.to(table.device)

    @cached_property
    def _replacements(self) -> dict[str, Callable[..., torch.Tensor]]:
        """torch.compile must run them as they are, and must see the same ones in each call."""

        def replacement(name: str, run: Callable[..., torch.Tensor]) -> Any:
            def call(*args: Any, **kwargs: Any) -> torch.Tensor:
                bound = _SIGNATURES[name].bind(*args, **kwargs)
                bound.apply_defaults()
                return run(partial(_STOCK[name], **bound.arguments), **bound.arguments)

            return torch.compiler.disable(call)

        runs = dict.fromkeys(_STOCK, self._look_up) | {"instance_norm": self._instance_norm}
        return {name: replacement(name, run) for name, run in runs.items()}

    def _look_up(self, stock: Callable[..., torch.Tensor], **given: Any) -> torch.Tensor:
        table, indices, most = given["weight"], given["input"], given["max_norm"]
        number = next((n for n, known in enumerate(self._tables) if known is table), None)
        if most is None or number is None:
            return stock()
        indices = (indices.values() if indices.is_nested else indices).flatten().long()
        if self._rows is None:
            output = stock()
            if table not in self._unshared:
                self._unshared[table] = table.new_zeros(len(table), dtype=torch.bool)
            self._unshared[table][indices] = True
            return output
        # Now and not after the pass, since the model may go on to use the whole table.
        own = indices.unique().numpy(force=True) if self._rows else np.zeros(0, np.int64)
        worker_info = self._strategy.worker_info
        counts = np.zeros(
            worker_info.size + 1
        )  # each worker's rows, and whether any has unshared ones
        counts[worker_info.rank], counts[-1] = len(own), bool(self._unshared)
        *lengths, has_unshared = self._summed(counts, number).astype(np.int64).tolist()
        if has_unshared:
            self.share_rows()
        if sum(lengths):
            rows, start = np.zeros(sum(lengths), np.int64), sum(lengths[: worker_info.rank])
            rows[start : start + len(own)] = own
            self._strategy.all_reduce_array(rows)
            everyones = torch.from_numpy(rows).to(table.device)
            torch.embedding_renorm_(table.detach(), everyones, most, given["norm_type"])
        return stock(max_norm=None)

    def _instance_norm(self, stock: Callable[..., torch.Tensor], **given: Any) -> torch.Tensor:
        """An update is linear in a mean over the rows, so the workers' results are averaged."""
        mean, variance = given["running_mean"], given["running_var"]
        number = next((n for n, x in enumerate(self._norms) if x.running_mean is mean), None)
        if self._rows is None or number is None or mean is None or not given["use_input_stats"]:
            return stock()
        if self._rows:
            output, count = stock(), len(given["input"])
        else:
            output, count = stock(running_mean=None, running_var=None), 0
        own = torch.cat([mean, variance]).double().numpy(force=True)
        sums = self._summed(np.append(own, 1.0) * count, len(self._tables) + number)
        if sums[-1]:
            means = torch.from_numpy(sums[:-1] / sums[-1]).chunk(2)
            for buffer, values in zip((mean, variance), means, strict=True):
                buffer.data.copy_(values)
        return output

    def _summed(self, values: np.ndarray, number: int) -> np.ndarray:
        return sum_in_layer(values, number, self._strategy, _out_of_step)


def _tables(models: Sequence[nn.Module]) -> list[torch.Tensor]:
    """Returns the weights that a lookup renormalises, each once."""
    layers = (layer for model in models for layer in model.modules())
    tables = (
        layer._parameters.get("weight")
        for layer in layers
        if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.max_norm is not None
    )
    return [table for table in dict.fromkeys(tables) if table is not None]


def _out_of_step() -> ArgumentError:
    return ArgumentError(
        "The workers did not run the same layers in this step, so they cannot share what "
        "Embedding(max_norm=) or InstanceNorm(track_running_stats=True) changes. Whether a step "
        "runs such a layer must not depend on a worker's rank, rows or random numbers. Run it on "
        "every worker, even on no rows, or use one worker."
    )
