"""Names for metrics. They hold settings only, and need no framework until they are used."""

import pkgutil
from typing import Any

from learn.errors import ArgumentError

# torch's implementation of the stock metrics. It is loaded by name, because torch is optional and
# because the frameworks' packages import this module.
_PYTORCH_METRIC = "learn.pytorch.metrics.collection:Accumulator"


class Metric:
    """Subclass it and define `get_pytorch_metric` for a metric of your own."""

    def get_name(self) -> str:
        """The metric's key in the results."""
        return type(self).__name__

    def get_pytorch_metric(self) -> Any:
        """A torchmetrics object, or any object with `__call__(preds, targets)` and `compute()`."""
        raise NotImplementedError


class StockMetric(Metric):
    """One that each framework implements itself."""

    def get_pytorch_metric(self) -> Any:
        return pkgutil.resolve_name(_PYTORCH_METRIC)(self)


class ScoreMetric(StockMetric):
    """Reads class scores. `from_logits=None` decides what they are from the loss."""

    def __init__(self, *, from_logits: bool | None = None) -> None:
        self.from_logits = from_logits


class Accuracy(ScoreMetric):
    """Of the highest score if there is a score for each class, else of scores cut at 0.5."""

    def __init__(self, zero_based_label: bool = True, *, from_logits: bool | None = None) -> None:
        super().__init__(from_logits=from_logits)
        self.zero_based_label = zero_based_label


class BinaryAccuracy(ScoreMetric):
    """Of each score, cut at a probability of 0.5."""


class CategoricalAccuracy(ScoreMetric):
    """Of the highest score, against one-hot labels."""


class SparseCategoricalAccuracy(ScoreMetric):
    """Of the highest score, against class numbers."""


class Top5Accuracy(ScoreMetric):
    """How often the label is among the five highest scores."""


class AveragedMetric(ScoreMetric):
    """`average=None` is the positive class's score for two classes, and "micro" for more."""

    def __init__(self, *, average: str | None = None, from_logits: bool | None = None) -> None:
        if average not in (None, "micro", "macro", "weighted"):
            raise ArgumentError(f"average is 'micro', 'macro' or 'weighted', not {average!r}.")
        super().__init__(from_logits=from_logits)
        self.average = average


class Precision(AveragedMetric):
    """The share of predicted positives that are positive."""


class Recall(AveragedMetric):
    """The share of positives that are predicted."""


class F1Score(AveragedMetric):
    """The harmonic mean of precision and recall."""


class AUC(ScoreMetric):
    """The area under the ROC curve: exact, or from `threshold_num` thresholds in fixed memory.

    With more than two classes, or several labels a row, the mean over those that occur.
    """

    def __init__(
        self, threshold_num: int | None = None, *, from_logits: bool | None = None
    ) -> None:
        if threshold_num is not None and (not isinstance(threshold_num, int) or threshold_num < 2):
            raise ArgumentError(
                f"threshold_num must be at least 2, or None, not {threshold_num!r}."
            )
        super().__init__(from_logits=from_logits)
        self.threshold_num = threshold_num


class ROC(ScoreMetric):
    """(false positive rates, true positive rates, thresholds)."""


class PrecisionRecallCurve(ScoreMetric):
    """(precisions, recalls, thresholds)."""


class BinaryCrossEntropy(ScoreMetric):
    """The mean over all scores, with probabilities kept 1e-7 away from 0 and 1."""


class CategoricalCrossEntropy(ScoreMetric):
    """The mean over rows, against one-hot labels."""


class SparseCategoricalCrossEntropy(ScoreMetric):
    """The mean over rows, against class numbers."""


class KLDivergence(ScoreMetric):
    """The mean over rows of the divergence of the scores from the labels' distribution."""


class Poisson(StockMetric):
    """The mean of `rate - label * log(rate)`."""


class MSE(StockMetric):
    """The mean squared error over all elements."""


class MAE(StockMetric):
    """The mean absolute error over all elements."""
