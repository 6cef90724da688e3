"""The area under the ROC curve of each column, averaged over those that have both labels.

torchmetrics counts a column with one label only as 0, which drags the mean down.
"""

import torch
from torchmetrics import Metric
from torchmetrics.functional.classification import binary_auroc


class ExactAUC(Metric):
    """Goes by the scores' ranks, so it needs no sigmoid, which would make large scores tie."""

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
    """Counts the probabilities between evenly spaced thresholds, in fixed memory."""

    counts: torch.Tensor  # (label, column, bin)

    def __init__(self, columns: int, thresholds: int) -> None:
        super().__init__()
        self.add_state("counts", torch.zeros(2, columns, thresholds, dtype=torch.int64), "sum")

    def update(self, chances: torch.Tensor, target: torch.Tensor) -> None:
        _, columns, thresholds = self.counts.shape
        places = target, torch.arange(columns), (chances.nan_to_num() * (thresholds - 1)).long()
        self.counts.index_put_(places, torch.tensor(1), accumulate=True)

    def compute(self) -> torch.Tensor:
        negatives, positives = self.counts.double()
        beaten = negatives.cumsum(1) - negatives / 2  # a tie counts half
        return ((positives * beaten).sum(1) / (positives.sum(1) * negatives.sum(1))).nanmean()
