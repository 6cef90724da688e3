"""What a search of PyTorch models needs: parts by name, Orca's arrays, and the metric."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from learn.errors import ArgumentError, DataError
from learn.metrics import Accuracy
from learn.pytorch.data import tensors
from orca.automl._metrics import Scorer
from orca.automl._objective import SCORE, Goal
from orca.automl.pytorch_utils import LR_NAME
from orca.learn import _arguments as arguments
from orca.learn.pytorch import Estimator

_DEFAULT_RATE = 0.001
_EXACT_IN_FLOAT32 = 2**24


class TorchKit:
    compiles_metrics = False

    def __init__(self, model_creator: Any, optimizer: Any, loss: Any, **settings: Any) -> None:
        parts = {"model_creator": model_creator, "optimizer": optimizer, "loss": loss}
        if missing := [role for role, part in parts.items() if part is None]:
            raise ArgumentError(f"AutoEstimator.from_torch needs {missing[0]}=, and got None.")
        if isinstance(optimizer, str):
            is_optimizer = partial(_derives_from, torch.optim.Optimizer)
            optimizer = partial(
                _optimizer, _named("optimizer", optimizer, torch.optim, is_optimizer)
            )
        if isinstance(loss, str):
            loss = _named("loss", loss, nn, partial(_derives_from, nn.modules.loss._Loss))()
        self.plain = partial(
            Estimator.from_torch, model=model_creator, optimizer=optimizer, loss=loss, **settings
        )

    def scoring(self, goal: Goal) -> Estimator:
        if goal.scorer is None:
            return self.plain()
        # The stock metric knows from the loss whether the outputs are logits.
        is_accuracy = goal.scorer.metric == "accuracy"
        return self.plain(metrics={SCORE: Accuracy() if is_accuracy else _OfAllRows(goal.scorer)})

    def inputs(self, data: Any, validation_data: Any) -> tuple[Any, Any]:
        if validation_data is None:
            raise ArgumentError("A search of PyTorch models needs validation_data= to score them.")
        return _as_in_orca(data), _as_in_orca(validation_data)


class _OfAllRows:
    """The runner shows one copy of such a metric every worker's batches."""

    def __init__(self, scorer: Scorer) -> None:
        self._scorer, self._batches = scorer, list[tuple[Any, Any]]()

    def __call__(self, output: Any, target: Any) -> None:
        self._batches.append((target, output))

    def compute(self) -> float:
        return self._scorer(tensors.map_tensors(tensors.to_numpy, self._batches))


def _as_in_orca(data: Any) -> Any:
    """The features of `(x, y)` as floats, with a second axis."""
    is_pair = isinstance(data, list | tuple) and len(data) == 2
    if not (is_pair and isinstance(x := data[0], np.ndarray)):
        return data
    if x.dtype.kind in "biu":
        if x.size and max(int(x.max()), -int(x.min())) > _EXACT_IN_FLOAT32:
            raise DataError(
                "In (x, y), x becomes float32, which cannot hold these integers. Give the arrays "
                "as {'x': x, 'y': y}, which keeps their types."
            )
        x = x.astype(np.float32)
    return x[:, None] if x.ndim == 1 else x, data[1]


def _named(role: str, name: str, module: Any, is_one: Callable[[Any], bool]) -> Any:
    known = {key: value for key, value in vars(module).items() if is_one(value)}
    return known[arguments.choice(role, name, known)]


def _derives_from(base: type, value: Any) -> bool:
    return isinstance(value, type) and issubclass(value, base) and value is not base


def _optimizer(kind: Any, model: nn.Module, config: dict[str, Any]) -> torch.optim.Optimizer:
    return kind(model.parameters(), lr=config.get(LR_NAME, _DEFAULT_RATE))
