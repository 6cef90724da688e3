"""Turns each worker's gradients into the global batch's, when a backward pass ends.

One flat all-reduce carries the weighted gradients, the weights, which parameters were used and the
vote to stop. DistributedDataParallel has no room for the last three, each of which would cost a
round trip, and it cannot add a summed loss's pass to gradients that are already global.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch.autograd.graph import get_gradient_edge
from torch.nn.parameter import is_lazy

from learn.errors import InputError
from learn.pytorch.losses.wrapper import Step
from learn.pytorch.strategy import Strategy


def vote(
    strategy: Strategy, stop: bool, interrupt: bool, leave: bool, in_backward: bool = False
) -> list[bool]:
    """Whether any worker says `stop`, whether any says `interrupt`, and whether any `leave`."""
    votes = np.array([stop, interrupt, leave, in_backward], np.int32)
    strategy.all_reduce_array(votes)
    *counts, passes = votes.tolist()
    if 0 < passes < strategy.worker_info.size:
        raise InputError(
            "The workers are out of step: they did not all call backward() equally often. "
            "Whether a MainCallback or an operator calls it must not depend on the worker's rows."
        )
    return [count > 0 for count in counts]


class GradientExchange:
    def __init__(self, strategy: Strategy, step: Callable[[], Step], *, wary: bool) -> None:
        """`step` gives what this worker's share counts for.

        If `wary`, a vote before each exchange checks that every worker has come to it: Gloo aborts
        the process when collectives of different sizes meet.
        """
        self._wary = wary
        self._strategy = strategy
        self._step, self._device = step, strategy.device
        self._watched: dict[torch.Tensor, Any] = {}  # the hook lives only as long as its node
        self._apart: set[torch.Tensor] = set()  # have had a sparse gradient on some worker
        self._earlier: dict[torch.Tensor, torch.Tensor | None] | None = None
        self._wants_stop = False
        self._is_held = False
        self.stop_agreed = False
        self.passes = 0  # backward ones in this step. A lone worker notices them only if `wary`

    def watch(self, parameters: Iterable[torch.Tensor]) -> None:
        """Frozen parameters too, since they may be thawed at any time."""
        if self._strategy.worker_info.size == 1 and not self._wary:
            return
        for parameter in parameters:
            if parameter in self._watched or is_lazy(parameter):
                continue
            if parameter.is_floating_point() or parameter.is_complex():
                was_trained = parameter.requires_grad
                node = get_gradient_edge(parameter.requires_grad_()).node
                self._watched[parameter] = node, node.register_prehook(self._pass_begins)
                parameter.requires_grad_(was_trained)

    def release(self) -> None:
        for _, hook in self._watched.values():
            hook.remove()
        self._watched.clear()

    def step_begins(self, wants_stop: bool) -> None:
        self._wants_stop, self._earlier, self.passes = wants_stop, None, 0
        self.stop_agreed = wants_stop and self._strategy.worker_info.size == 1

    @contextmanager
    def accumulating(self) -> Iterator[None]:
        """The block's backward passes add up, from no gradients, and are exchanged as one."""
        # Those of parameters that no optimizer clears are global already.
        earlier = self._set_aside()
        self._is_held = True
        yield
        self._is_held, self.passes = False, 1
        if self._strategy.worker_info.size > 1:
            self._earlier = dict.fromkeys(p for p in self._watched if p.requires_grad) | earlier
            self._pass_ends()

    @contextmanager
    def dropping_gradients(self, drops: bool) -> Iterator[None]:
        """Within `accumulating`, leaves out the gradients of a part that is only a filler."""
        earlier = self._set_aside() if drops else {}
        yield
        for parameter, gradient in earlier.items():
            parameter.grad = gradient

    def _set_aside(self) -> dict[torch.Tensor, torch.Tensor | None]:
        earlier = {p: p.grad for p in self._watched if p.requires_grad}
        for parameter in earlier:
            parameter.grad = None
        return earlier

    def _pass_begins(self, _: Any) -> None:
        if self._strategy.worker_info.size == 1:
            self.passes = 1
        elif self._earlier is None and not self._is_held:
            self.passes += 1
            # Gradients of earlier passes are global already, and must not be summed again.
            self._earlier = self._set_aside()
            # The only way to run at the end of a pass; DistributedDataParallel and FSDP use it too.
            torch.autograd.Variable._execution_engine.queue_callback(self._pass_ends)

    @torch.no_grad()
    def _pass_ends(self) -> None:
        earlier, self._earlier = self._earlier or {}, None
        if self._wary:
            vote(self._strategy, False, False, False, in_backward=True)
        step = self._step()
        # Dropped rather than multiplied by 0, since a filler's gradients may be NaN.
        local = {p: p.grad for p in earlier if step.rows and p.grad is not None}
        summed = self._sum(list(earlier), local, step)
        for parameter, before in earlier.items():
            fresh = summed.get(parameter)
            if before is None or fresh is None:
                parameter.grad = fresh if before is None else before
            else:
                parameter.grad = _add(before, fresh)

    def _sum(
        self,
        parameters: list[torch.Tensor],
        local: dict[torch.Tensor, torch.Tensor],
        step: Step,
    ) -> dict[torch.Tensor, torch.Tensor]:
        weight = step.gradient_weight
        dense = [p for p in parameters if p not in self._apart] if self._apart else parameters
        gradients = [local.get(p) for p in parameters]
        sparse = [gradient is not None and gradient.is_sparse for gradient in gradients]
        notes = [step.weight, self._wants_stop, *(g is not None for g in gradients), *sparse]
        parts = [
            p.new_zeros(p.numel()) if (g := local.get(p)) is None or g.is_sparse else g.flatten()
            for p in dense
        ]
        # Promotes to float32 at least, which also keeps sums of half precision accurate.
        flat = torch.cat([*parts, torch.from_numpy(np.array(notes, np.float32)).to(self._device)])
        values, tail = flat.split_with_sizes([flat.numel() - len(notes), len(notes)])
        values.mul_(weight)
        self._strategy.all_reduce(flat)

        total, stops, *flags = tail.real.tolist()
        self.stop_agreed = stops > 0
        scale = 1 / total if total and not step.is_sum else 1.0
        values.mul_(scale)
        used = {p for p, flag in zip(parameters, flags, strict=False) if flag}
        self._apart.update(
            p for p, f in zip(parameters, flags[len(parameters) :], strict=True) if f
        )

        pieces = zip(dense, values.split_with_sizes([p.numel() for p in dense]), strict=True)
        summed = {p: _like(p, piece) for p, piece in pieces if p in used}
        if apart := [p for p in parameters if p in self._apart and p in used]:
            own = [local[p] * (weight * scale) if p in local else None for p in apart]
            for parameter, *shares in zip(apart, *self._strategy.gather(own), strict=True):
                summed[parameter] = reduce(_add, (share for share in shares if share is not None))
        return summed


def _like(parameter: torch.Tensor, flat: torch.Tensor) -> torch.Tensor:
    if flat.dtype == parameter.dtype and parameter.is_contiguous():
        return flat if parameter.ndim == 1 else flat.view_as(parameter)
    values = flat if parameter.is_complex() else flat.real
    return torch.empty_like(parameter).copy_(values.view(parameter.shape))


def _add(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    return second + first if first.is_sparse else first + second  # sparse + dense is not defined
