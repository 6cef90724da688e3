"""Computes each column's area under the ROC curve, averaged over the columns with both labels.

torchmetrics is not used for the mean, since it counts a column that has only one label as 0.
"""

import torch
from torchmetrics import Metric
from torchmetrics.functional.classification import binary_auroc


class ExactAUC(Metric):
    """Computes the exact area from the scores' ranks. A sigmoid would make large scores tie."""

    scores: list[torch.Tensor]
    targets: list[torch.Tensor]

    def __init__(self) -> None:
        super().__init__()
        self.add_state("scores", [], "cat")
        self.add_state("targets", [], "cat")

    def update(self, scores: torch.Tensor, target: torch.Tensor) -> None:
        self.scores.append(scores)
        self.targets.append(target.bool())

    def compute(self) -> torch.Tensor:
        scores, targets = torch.cat(self.scores), torch.cat(self.targets)
        areas = [
            binary_auroc(
                column.unique(return_inverse=True)[1].double() / len(column), target.long()
            )
            for column, target in zip(scores.T, targets.T, strict=True)
            if target.any() and not target.all()
        ]
        if not areas or scores.isnan().any():
            return torch.tensor(torch.nan)
        return torch.stack(areas).mean()


class BinnedAUC(Metric):
    """Estimates the area in fixed memory, from counts between evenly spaced thresholds."""

    counts: torch.Tensor  # The axes are (label, column, bin).

    def __init__(self, columns: int, thresholds: int) -> None:
        super().__init__()
        self.add_state("counts", torch.zeros(2, columns, thresholds, dtype=torch.int64), "sum")

    def update(self, probabilities: torch.Tensor, target: torch.Tensor) -> None:
        _, columns, thresholds = self.counts.shape
        indices = (
            target,
            torch.arange(columns),
            (probabilities.nan_to_num() * (thresholds - 1)).long(),
        )
        self.counts.index_put_(indices, torch.tensor(1), accumulate=True)

    def compute(self) -> torch.Tensor:
        negatives, positives = self.counts.double()
        negatives_below = negatives.cumsum(1) - negatives / 2  # A tie counts half.
        pairs = positives.sum(1) * negatives.sum(1)
        return ((positives * negatives_below).sum(1) / pairs).nanmean()
