"""Computes precision, recall and F1 from predictions that are class numbers and not scores."""

from collections.abc import Callable

import torch
from torchmetrics import Metric

from learn.errors import DataError

# It takes a torchmetrics task and the number of classes or labels, and returns a metric's creator.
MetricFactory = Callable[[str, int], Callable[[], Metric]]


class PredictedClasses(Metric):
    """Keeps the predictions and the labels, since only all the rows tell how many classes exist."""

    predicted: list[torch.Tensor]
    targets: list[torch.Tensor]

    def __init__(self, name: str, factory: MetricFactory, ignored_label: int | None) -> None:
        super().__init__()
        self._name, self._factory, self._ignored_label = name, factory, ignored_label
        self.add_state("predicted", [], "cat")
        self.add_state("targets", [], "cat")

    def update(self, predicted: torch.Tensor, target: torch.Tensor) -> None:
        self.predicted.append(predicted.clone())
        self.targets.append(target.clone())

    def compute(self) -> torch.Tensor:
        sides = self.predicted, self.targets
        pairs = torch.stack([torch.cat([batch.flatten() for batch in side]) for side in sides])
        if self._ignored_label is not None:
            pairs = pairs[:, pairs[1] != self._ignored_label]
        task, count = "multiclass", 2
        if (pairs > 1).any():
            if (pairs < 0).any():
                raise DataError(
                    f"{self._name} takes class numbers from 0 up, but one is {pairs.min()}. Number "
                    "the classes from 0, or leave those rows out."
                )
            # The classes are numbered anew, so that the counts need no room for unused numbers.
            classes, pairs = pairs.unique(return_inverse=True)
            count = max(len(classes), 3)  # With two, the default is the positive class's score.
        else:
            pairs = pairs.clamp(min=0)  # Margin losses call the negative class -1.
            first, *others = {batch.shape[1:] for batch in self.targets}
            is_table = not others and len(first) == 1 and first[0] > 1
            if is_table and self._ignored_label is None:  # A row has several labels.
                task, count, pairs = "multilabel", first[0], pairs.reshape(2, -1, first[0])
        metric = self._factory(task, count)().to(pairs.device)
        metric.distributed_available_fn = lambda: False  # The workers' rows are joined already.
        metric.update(*pairs)
        return metric.compute()
