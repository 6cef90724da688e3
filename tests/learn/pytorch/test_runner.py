"""Random models, losses and optimizers on 1, 2 and 3 workers, against a plain torch loop."""

import random
from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from learn.data.plan import BatchPlan
from learn.step_options import StepOptions
from tests.learn.pytorch.cases import parametrize_mostly_slow
from tests.learn.pytorch.reference import assert_matches

WIDTH, CLASSES = 4, 3


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


class LastState(nn.GRU):
    def forward(self, x):
        return super().forward(x[:, :, None])[0][:, -1]


def as_image(*layers):
    return nn.Sequential(nn.Unflatten(1, (1, 2, 2)), *layers, nn.Flatten())


LAYERS = [
    lambda: nn.Linear(WIDTH, WIDTH),
    lambda: nn.Tanh(),
    lambda: nn.PReLU(),
    lambda: nn.LayerNorm(WIDTH),
    lambda: nn.GroupNorm(1, WIDTH),
    lambda: nn.BatchNorm1d(WIDTH),
    lambda: nn.BatchNorm1d(WIDTH, momentum=None, affine=False),
    lambda: nn.LazyBatchNorm1d(eps=0.1),
    lambda: Residual(nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH), nn.GELU()),
    lambda: as_image(nn.Conv2d(1, 2, 3, padding=1), nn.BatchNorm2d(2), nn.Conv2d(2, 1, 1)),
    lambda: LastState(1, WIDTH, batch_first=True),
]


def dice(output, y):
    scores, wanted = output.softmax(1)[:, 0], (y == 0).double()
    return 1 - (2 * (scores * wanted).sum() + 1) / (scores.sum() + wanted.sum() + 1)


def pairwise(output, y):
    is_above = y[:, None] > y[None, :]
    gaps = output[:, None, 0] - output[None, :, 0]
    return (functional.softplus(-gaps) * is_above).sum() / is_above.sum().clamp(min=1)


def listwise(output, y):
    return -(y.double().softmax(0) * output[:, 0].log_softmax(0)).sum()


def in_batch_negatives(output, y):
    return functional.cross_entropy(output @ output.roll(1, 1).T, torch.arange(len(y)))


def by_position(output, y):
    """It changes if the rows of a batch come in another order."""
    return ((output[:, 0] - y) ** 2 / torch.arange(1, len(y) + 1)).sum()


def with_missing_labels(output, y):
    tasks = (output[y == task, task] for task in range(CLASSES))
    return sum((known - 1).square().mean() if len(known) else known.sum() for known in tasks)


def row_mean(output, y):
    return (output[:, 0] - y).square().mean()


row_mean.reduction = "mean"
CLASS_WEIGHTS = torch.tensor([0.5, 1.0, 3.0], dtype=torch.float64)
# Each has the denominator by which torch itself would join several batches, or None for the rows.
LOSSES = [
    (nn.CrossEntropyLoss(), None),
    (nn.CrossEntropyLoss(weight=CLASS_WEIGHTS), lambda y: CLASS_WEIGHTS[y].sum()),
    (nn.MultiMarginLoss(), None),
    (row_mean, None),
    (lambda output, y: (output[:, 0] - y).square().sum(), None),
    (lambda output, y: (output[:, 0] - y).square().mean().sqrt(), None),
    *((loss, None) for loss in (dice, pairwise, listwise, in_batch_negatives)),
    *((loss, None) for loss in (by_position, with_missing_labels)),
]
OPTIMIZERS = [
    partial(torch.optim.SGD, lr=0.02, momentum=0.9, weight_decay=0.1),
    # With the usual eps, these would blow up the rounding in a gradient that is zero.
    partial(torch.optim.Adam, lr=0.02, eps=1e-4),
    partial(torch.optim.RMSprop, lr=0.01, eps=1e-4),
    partial(torch.optim.LBFGS, lr=0.02, max_iter=2),
]


@dataclass
class Case:
    layers: list
    loss: object
    denominator: object
    optimizer: object
    rows: int
    batch_size: int
    parts: int
    shuffle: bool

    @staticmethod
    def drawn(seed):
        draw = random.Random(seed)
        return Case(
            [draw.choice(LAYERS) for _ in range(draw.randint(1, 3))],
            *LOSSES[seed % len(LOSSES)],
            draw.choice(OPTIMIZERS),
            rows=draw.randint(9, 14),
            batch_size=draw.choice([2, 4, 5, 7]),
            parts=draw.choice([1, 1, 2, 3]),
            shuffle=draw.random() < 0.5,
        )

    def model(self):
        layers = [nn.Linear(WIDTH, WIDTH), *(layer() for layer in self.layers)]
        return nn.Sequential(*layers, nn.Linear(WIDTH, CLASSES)).double()

    def loss_over(self, model, x, y):
        """The mean of the loss over runs of `batch_size` rows."""
        total, weights = 0.0, 0.0
        for rows, labels in zip(x.split(self.batch_size), y.split(self.batch_size), strict=True):
            for layer in model.modules():
                if isinstance(layer, nn.BatchNorm1d | nn.LazyBatchNorm1d):
                    layer.train(model.training and len(rows) > 1)
            weight = len(rows) if self.denominator is None else self.denominator(labels)
            total, weights = total + self.loss(model(rows), labels) * weight, weights + weight
        return total / weights

    def plain_loop(self, x, y, epochs):
        torch.manual_seed(0)
        model, x, y = self.model(), torch.tensor(x), torch.tensor(y)
        optimizer = self.optimizer(model.parameters())

        def closure(rows):
            optimizer.zero_grad()
            (loss := self.loss_over(model, x[rows], y[rows])).backward()
            return loss

        for epoch in range(epochs):
            size = self.batch_size * self.parts
            plan = BatchPlan(rows=self.rows, batch_size=size, shuffle=self.shuffle, epoch=epoch)
            for window in plan.windows():
                for batch in window.batches:
                    optimizer.step(partial(closure, window.rows[batch]))
        with torch.no_grad():
            return model.state_dict(), self.loss_over(model.eval(), x, y).item()


@parametrize_mostly_slow("seed", range(48), quick=[1, 8])
def test_any_number_of_workers_gives_the_plain_loops_model(processes, seed):
    case, draw = Case.drawn(seed), np.random.default_rng(seed)
    x, y = draw.normal(size=(case.rows, WIDTH)), draw.integers(CLASSES, size=case.rows)
    weights, val_loss = case.plain_loop(x, y, epochs=2)
    spec = {"model": case.model, "optimizer": case.optimizer, "loss": case.loss}
    spec["step_options"] = StepOptions(accumulate_steps=case.parts)
    for workers in (1, 2, 3):
        results = processes.fit(
            spec,
            (x, y),
            case.batch_size * case.parts,
            shuffle=case.shuffle,
            validation=(x, y),
            validation_batch_size=case.batch_size,
            epochs=2,
            workers=workers,
        )
        assert_matches(results, weights, tolerance=1e-5)
        assert results[0].stats[-1].overall["val_loss"] == pytest.approx(val_loss, rel=1e-5)
