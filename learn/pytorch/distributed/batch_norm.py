"""Makes BatchNorm use the statistics of the global batch, with no change to the user's model.

While a step's own work runs, `torch.nn.functional.batch_norm` is replaced. So the layers keep
their classes and keys, and a callback that runs the model between steps meets no collective.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torch.nn.modules.batchnorm import _BatchNorm

from learn.errors import ArgumentError
from learn.pytorch.distributed.layer_sum import sum_in_layer
from learn.pytorch.losses.wrapper import Step
from learn.pytorch.strategy import Strategy

_STOCK = functional.batch_norm
_REMEDY = "Pass sync_batch_norm=False to let each worker use the statistics of its own rows."


class BatchNormSync:
    def __init__(self, strategy: Strategy, step: Callable[[], Step], enabled: bool) -> None:
        """`step` gives the share that is being worked on."""
        self._strategy, self._step, self._enabled = strategy, step, enabled
        self._is_shared = enabled and strategy.worker_info.size > 1
        self._layers: list[_BatchNorm] = []
        self._numbers: dict[int, int] = {}  # of the layers, by the ids of their tensors
        self._syncs = False
        self._replacement: Callable[..., torch.Tensor] | None = None
        self._had_one_value = False

    def find_layers(self, models: Sequence[nn.Module]) -> None:
        """Called before each pass, since a callback may change the model."""
        modules = [layer for model in models for layer in model.modules()]
        self._layers = [layer for layer in modules if isinstance(layer, _BatchNorm)]
        self._numbers = {
            id(tensor): number
            for number, layer in enumerate(self._layers, 1)
            for tensor in (layer.weight, layer.running_mean)
            if tensor is not None
        }
        self._had_one_value = False

    def refuse_scripted(self, models: Sequence[nn.Module]) -> None:
        """Called before an epoch's steps, when the layers are in the mode that they train in."""
        for layer in (x for model in models if self._is_shared for x in model.modules()):
            if "BatchNorm" in getattr(layer, "original_name", "") and layer.training:
                raise ArgumentError(
                    "BatchNorm in a TorchScript model cannot use the global batch's statistics. "
                    f"Train the plain model, and script it afterwards. {_REMEDY}"
                )

    def needs_global_batch(self, training: bool) -> bool:
        """A layer that tracks no running statistics uses the batch's in validation too."""
        return self._enabled and any(training or x.running_mean is None for x in self._layers)

    def refuse_lone_values(self) -> None:
        """Called after an epoch in which no forward pass on any worker had more than one row."""
        if self._had_one_value and not self._enabled:
            raise ArgumentError(
                "No worker gets more than one row a step, so BatchNorm cannot learn statistics "
                "from them. Leave sync_batch_norm on, or use a batch_size of at least twice the "
                "number of workers."
            )

    @contextmanager
    def applied(self, rows: int, in_lockstep: bool) -> Iterator[None]:
        """Held round the work on a share. It synchronises only if all workers are `in_lockstep`."""
        syncs = self._is_shared and in_lockstep
        uses_batch = (layer.training or layer.running_mean is None for layer in self._layers)
        if not (syncs or (rows <= 1 and any(uses_batch))):
            yield
            return
        # torch.compile must run it as it is, and must see the same function in each step.
        self._replacement = self._replacement or torch.compiler.disable(self._batch_norm)
        found, self._syncs = (functional.batch_norm, nn.SyncBatchNorm.forward), syncs
        _install(self._replacement, _BatchNorm.forward)
        try:
            yield
        finally:
            _install(*found)

    def _batch_norm(
        self,
        input: torch.Tensor,
        running_mean: torch.Tensor | None,
        running_var: torch.Tensor | None,
        weight: torch.Tensor | None = None,
        bias: torch.Tensor | None = None,
        training: bool = False,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> torch.Tensor:
        step = self._step()
        is_local = step.is_gathered or (step.rows and not self._syncs)
        if (is_local and input.numel() > input.shape[1]) or not training:
            return _STOCK(input, running_mean, running_var, weight, bias, training, momentum, eps)
        number = self._numbers.get(id(running_mean)) or self._numbers.get(id(weight), 0)
        count, mean, variance = self._statistics(input, number)
        self._had_one_value |= count == 1
        if running_mean is not None and running_var is not None:
            if count <= 1:  # torch itself would raise
                if number and (counter := self._layers[number - 1].num_batches_tracked) is not None:
                    counter.sub_(1)
                return _STOCK(input, running_mean, running_var, weight, bias, False, 0.0, eps)
            with torch.no_grad():
                running_mean.lerp_(mean.to(running_mean.dtype), momentum)
                running_var.lerp_(
                    (variance * (count / (count - 1))).to(running_var.dtype), momentum
                )
        weight = torch.ones_like(mean) if weight is None else weight.to(mean.dtype)
        bias = torch.zeros_like(mean) if bias is None else bias.to(mean.dtype)
        if input.requires_grad and count:
            step.shares_statistics = self._syncs
            statistics = mean, variance, eps, count, number
            input, weight, bias = _ThroughStatistics.apply(input, weight, bias, self, statistics)
        return _STOCK(input, mean, variance, weight, bias, False, 0.0, eps)

    def _statistics(self, x: torch.Tensor, number: int) -> tuple[int, torch.Tensor, torch.Tensor]:
        """Returns the number of values in a channel, and each channel's mean and variance."""
        kind, channels = torch.promote_types(x.dtype, torch.float32), x.shape[1]
        count = x.numel() // channels if self._step().rows else 0
        sums = np.zeros((2, channels))  # of the values and their squares, in float64
        if count:
            moments = torch.batch_norm_update_stats(x.detach().to(kind), None, None, 0.0)
            sums[0], sums[1] = (moment.numpy(force=True) for moment in moments)
            sums[1] += sums[0] ** 2
            sums *= count
        sums, count = self._summed(sums, count, number)
        sums /= max(1, count)
        sums[1] = np.maximum(sums[1] - sums[0] ** 2, 0.0)
        mean, variance = torch.from_numpy(sums).to(x.device, kind)
        return count, mean, variance

    def gradient_means(self, sums: torch.Tensor, count: int, number: int) -> torch.Tensor:
        """Turns this worker's sums of the backward pass into means over the global batch.

        The exchange will multiply each worker's gradients by its weight. So the sums are weighted
        in the same way, and the result is divided by this worker's weight.
        """
        weight = self._step().gradient_weight
        own = sums.double().numpy(force=True) * weight if weight else np.zeros(sums.shape)
        total, _ = self._summed(own, 0, -number)
        return torch.from_numpy(total / (count * (weight or 1.0))).to(sums.device, sums.dtype)

    def _summed(self, sums: np.ndarray, count: int, number: int) -> tuple[np.ndarray, int]:
        """Adds both over the workers, and checks that all of them are in the same layer."""
        if not self._syncs:
            return sums, count
        flat = sum_in_layer(np.append(sums, count), number, self._strategy, _out_of_step)
        return flat[:-1].reshape(sums.shape), int(flat[-1])


class _ThroughStatistics(torch.autograd.Function):
    """Passes BatchNorm's arguments on as they are, and completes the gradient of the input.

    The normalisation that follows takes the mean and variance as constants. The gradient that
    flows through those two is made of the gradients of the weight and the bias, over all workers.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Any, weight: Any, bias: Any, sync: BatchNormSync, statistics: tuple[Any, ...]
    ) -> tuple[torch.Tensor, ...]:
        ctx.save_for_backward(x, weight)
        ctx.sync, ctx.statistics = sync, statistics
        return x, weight, bias

    @staticmethod
    def backward(ctx: Any, of_x: Any, of_weight: Any, of_bias: Any) -> tuple[Any, ...]:
        if torch.is_grad_enabled():
            raise ArgumentError(
                "A gradient through BatchNorm cannot be differentiated again (create_graph=True) "
                f"while the workers share its statistics. {_REMEDY}"
            )
        (x, weight), (mean, variance, eps, count, number) = ctx.saved_tensors, ctx.statistics
        means = ctx.sync.gradient_means(torch.stack([of_weight, of_bias]), count, number)
        slope, shift = means * (weight * (variance + eps).rsqrt())
        through_statistics = _STOCK(x, mean, variance, slope, shift, False, 0.0, eps)
        return of_x - through_statistics, of_weight, of_bias, None, None


def _install(batch_norm: Any, sync_forward: Any) -> None:
    # torch's own SyncBatchNorm needs GPUs, and would count a filler's row.
    functional.batch_norm, nn.SyncBatchNorm.forward = batch_norm, sync_forward  # type: ignore[method-assign]


def _out_of_step() -> ArgumentError:
    return ArgumentError(
        "The workers did not run the same BatchNorm layers in this step, forward or backward, so "
        "they cannot share statistics. Which layers a step runs must not depend on a worker's "
        f"rank, rows or random numbers. {_REMEDY}"
    )
