"""The user's loss, and what must be known of it to combine workers' shares exactly."""

import copy
import functools
import inspect
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import nn
from torch.nn import functional
from torch.nn.modules.loss import _Loss

from learn.creators import takes_exactly
from learn.distributed.global_batch import RowOrder
from learn.errors import ArgumentError, DataError
from learn.pytorch.adapters import compiled
from learn.pytorch.data import tensors
from learn.pytorch.losses import labels
from learn.pytorch.losses.global_loss import gather_batch
from learn.pytorch.seeding import seeded_in_step
from learn.pytorch.strategy import Strategy

# "class logits" are of classes that exclude each other. "values" are on the scale of the labels.
Scores = Literal["class logits", "logits", "probabilities", "values"]

# Losses that compare each output with one label of the same type.
_ELEMENTWISE = (
    nn.BCELoss,
    nn.BCEWithLogitsLoss,
    nn.HingeEmbeddingLoss,
    nn.HuberLoss,
    nn.KLDivLoss,
    nn.L1Loss,
    nn.MSELoss,
    nn.MultiLabelSoftMarginLoss,
    nn.PoissonNLLLoss,
    nn.SmoothL1Loss,
    nn.SoftMarginLoss,
)
_BY_CLASS = (nn.CrossEntropyLoss, nn.NLLLoss, nn.MultiMarginLoss)
# The other stock losses that are a mean or a sum over rows.
_BY_ROW = (
    nn.CosineEmbeddingLoss,
    nn.CTCLoss,
    nn.GaussianNLLLoss,
    nn.MarginRankingLoss,
    nn.MultiLabelMarginLoss,
    nn.TripletMarginLoss,
    nn.TripletMarginWithDistanceLoss,
)
_ON_LOGITS = (nn.BCEWithLogitsLoss, nn.MultiLabelSoftMarginLoss, nn.SoftMarginLoss)
_ON_VALUES = (nn.HuberLoss, nn.L1Loss, nn.MSELoss, nn.SmoothL1Loss)
_CLASS_OF: dict[Any, type[nn.Module]] = {
    functional.binary_cross_entropy: nn.BCELoss,
    functional.binary_cross_entropy_with_logits: nn.BCEWithLogitsLoss,
    functional.cross_entropy: nn.CrossEntropyLoss,
    functional.huber_loss: nn.HuberLoss,
    functional.l1_loss: nn.L1Loss,
    functional.mse_loss: nn.MSELoss,
    functional.nll_loss: nn.NLLLoss,
    functional.smooth_l1_loss: nn.SmoothL1Loss,
}


class LossWrapper:
    """Stands in for the loss as `runner.criterion`, and notes each step's denominator."""

    _loss: Any

    def __init__(self, loss: Callable[..., Any]) -> None:
        loss = as_stock_module(loss)
        forward = getattr(type(loss), "forward", None)
        vars(self).update(
            _loss=loss,
            # A subclass with its own forward may do anything with its labels.
            _is_elementwise=any(forward is kind.forward for kind in _ELEMENTWISE),
            _is_by_class=any(forward is kind.forward for kind in _BY_CLASS),
            _is_stock=any(forward is kind.forward for kind in _ELEMENTWISE + _BY_CLASS + _BY_ROW),
            _suited=labels.LabelAdapter(loss),
            _spreads={},  # by the numbers of outputs and labels
            step=Step(0, None),
        )

    def __getattr__(self, name: str) -> Any:
        if name == "_loss":  # asked for while unpickling
            raise AttributeError(name)
        return getattr(self._loss, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self):
            vars(self)[name] = value
        else:
            setattr(self._loss, name, value)

    @property
    def scores(self) -> Scores | None:
        if isinstance(self._loss, _BY_CLASS):  # NLLLoss's log-probabilities are logits too
            return "class logits"
        if isinstance(self._loss, _ON_LOGITS):
            return "logits"
        if isinstance(self._loss, _ON_VALUES):
            return "values"
        return "probabilities" if isinstance(self._loss, nn.BCELoss) else None

    @property
    def ignored_label(self) -> int | None:
        return getattr(self._loss, "ignore_index", None)

    @property
    def takes_one_label(self) -> bool:
        return takes_exactly(getattr(self._loss, "forward", self._loss), 2)

    @property
    def needs_global_batch(self) -> bool:
        """Whether nothing says that the loss is a mean or a sum over rows."""
        loss = _uncompiled(self._loss)
        reduction = getattr(loss, "reduction", None)
        # A subclass of a torch loss gets "mean" by default, whatever its own forward computes.
        is_torchs = isinstance(loss, _Loss) or hasattr(loss, "original_name")  # or is scripted
        is_default = is_torchs and getattr(type(loss), "reduction", None) != "mean"
        return not (
            self._is_stock or reduction == "sum" or (reduction == "mean" and not is_default)
        )

    def of_batch(self, output: Any, target: Any, strategy: Strategy) -> torch.Tensor:
        """Returns the loss of the stock forward pass, on the global batch if it needs that."""
        step: Step = self.step
        if step.order is None or not self.needs_global_batch:
            return self._with_arguments(output, target)
        own_weights = step.weights
        if strategy.worker_info.size > 1:
            share = output, target, own_weights
            output, target, step.weights = gather_batch(share, step.rows, step.order, strategy)
            step.is_gathered = True
        with seeded_in_step(step.seed % 2**64):  # so that all draw the same negatives, say
            loss = self._with_arguments(output, target)
        step.weights, step.is_gathered = own_weights, False
        return loss

    def _with_arguments(self, output: Any, target: Any) -> torch.Tensor:
        outputs, targets = tensors.spread(output), tensors.spread(target)
        if (counts := (len(outputs), len(targets))) not in self._spreads:
            self._spreads[counts] = _spreads(getattr(self._loss, "forward", self._loss), *counts)
        spreads_outputs, spreads_labels = self._spreads[counts]
        targets = targets if spreads_labels else (target,)
        self.step.label_count = len(targets)
        return self(*(outputs if spreads_outputs else (output,)), *targets)

    def __call__(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        step: Step = self.step
        step.is_sum = getattr(self._loss, "reduction", None) == "sum"
        if kwargs or len(args) < 2:
            return self._reduce(self._loss(*args, **kwargs), step)
        if len(args) > 2 or not (self._is_elementwise or self._is_by_class):
            split = max(1, len(args) - step.label_count)
            return self._reduce(self._suited(args[:split], args[split:])[0], step)

        output, target = args
        name = type(self._loss).__name__
        if not (isinstance(output, torch.Tensor) and isinstance(target, torch.Tensor)):
            raise DataError(
                f"{name} takes one output tensor and one label tensor, and got a "
                f"{type(output).__name__} and a {type(target).__name__}. Write a loss function "
                "that picks what it needs."
            )
        if self._is_elementwise:
            target = labels.like_output(output, target, name).to(output.dtype)
        else:
            output, target = _by_class(output, target, name)
        if step.weights is not None:
            unreduced = copy.copy(self._loss)
            unreduced.reduction = "none"
            return self._reduce(unreduced(output, target), step)
        if self._loss.reduction == "mean":
            step.denominator = self._denominator(target)
            if not step.denominator:  # every label is ignored, and torch would give 0 / 0
                return output.flatten()[:0].sum()
        return self._reduce(self._loss(output, target), step)

    def _denominator(self, target: torch.Tensor) -> float:
        if self._is_elementwise:
            return target.numel()
        if target.is_floating_point():  # a probability for each class
            return target.numel() / target.shape[1]
        if self.ignored_label is None:
            return target.numel()
        counted = target[target != self.ignored_label]
        weight = self._loss.weight
        return len(counted) if weight is None else weight[counted].sum().item()

    def _reduce(self, loss: Any, step: "Step") -> torch.Tensor:
        if not isinstance(loss, torch.Tensor):
            return loss  # several losses, for a MainCallback to combine
        weights = step.take_weights()
        if weights is None:
            return loss.mean() if loss.ndim else loss
        if loss.shape[:1] != weights.shape and len(weights) > 1:
            raise ArgumentError(
                "weight_col needs a loss for each row, and this loss gave the shape "
                f"{tuple(loss.shape)} for {len(weights)} rows. Use a stock loss, or return the "
                "rows' losses unreduced (reduction='none')."
            )
        by_row = loss.reshape(len(weights), -1)
        if step.is_sum:
            return (weights * by_row.sum(1)).sum()
        adds_within_row = getattr(self._loss, "reduction", None) == "batchmean"
        return (weights * (by_row.sum(1) if adds_within_row else by_row.mean(1))).mean()


class Step:
    """What one share's loss counts for. By default, it is taken as a mean over rows."""

    def __init__(
        self, rows: int, weights: torch.Tensor | None, order: RowOrder | None = None, seed: int = 0
    ) -> None:
        """`order` is given where all workers take the step together. They share the `seed`."""
        self.rows, self.order, self.seed = rows, order, seed
        self.weights = weights
        self.weights_were_used = weights is None
        self.denominator: float = rows
        self.is_sum = False
        self.label_count = 1  # how many of the loss's last arguments are labels
        self.is_gathered = False  # true while the loss runs on the rows of all workers
        self.shares_statistics = False  # whether BatchNorm's gradient crosses between workers
        self.unit = 0.0  # in a part of an accumulated step, the weight of all its parts' gradients

    @property
    def weight(self) -> float:
        if not self.rows:
            return 0.0
        return 1.0 if self.is_sum else self.denominator

    @property
    def gradient_weight(self) -> float:
        """What the exchange multiplies this worker's gradients by.

        Rows whose labels are all ignored still have gradients, through BatchNorm's statistics.
        """
        return (self.unit or self.weight or float(self.shares_statistics)) if self.rows else 0.0

    def take_weights(self) -> torch.Tensor | None:
        self.weights_were_used = True
        return self.weights


def as_stock_module(loss: Any) -> Any:
    """Turns a function of torch.nn.functional, or a compiled stock loss, into the stock module."""
    if type(plain := _uncompiled(loss)) in _ELEMENTWISE + _BY_CLASS + _BY_ROW:
        return plain
    is_partial = isinstance(loss, functools.partial) and not loss.args
    function, settings = (loss.func, loss.keywords) if is_partial else (loss, {})
    for known, kind in _CLASS_OF.items():
        if function is known and settings.keys() <= inspect.signature(kind).parameters.keys():
            return kind(**settings)
    return loss


def _uncompiled(loss: Any) -> Any:
    return compiled.inner(loss) if isinstance(loss, nn.Module) else loss


def _spreads(loss: Callable[..., Any], outputs: int, labels: int) -> tuple[bool, bool]:
    """Returns whether the loss takes its outputs, and its labels, as separate arguments."""
    for choice in (True, True), (False, True), (True, False), (False, False):
        if takes_exactly(loss, (outputs if choice[0] else 1) + (labels if choice[1] else 1)):
            return choice
    return True, True


def _by_class(
    output: torch.Tensor, target: torch.Tensor, name: str
) -> tuple[torch.Tensor, torch.Tensor]:
    if output.ndim == 1 and len(target) == 1:  # the model's own squeeze() took the batch axis
        output = output[None]
    if output.ndim > 1 and output.shape[1] > 1 and target.shape == output.shape:
        return output, target.to(output.dtype)
    wanted = output.shape[:1] + output.shape[2:]
    if output.ndim < 2 or output.shape[1] < 2 or target.numel() != wanted.numel():
        raise DataError(
            f"{name} needs a score for each of at least two classes and a class number for each "
            f"row, but the output has the shape {tuple(output.shape)} and the labels "
            f"{tuple(target.shape)}. For one score a row, use nn.BCEWithLogitsLoss."
        )
    return output, labels.whole(target.reshape(wanted), name)
