"""What a search of Keras models needs: a metric that the model was not compiled with."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from learn.data.batches import BatchSource, Feed
from learn.distributed.channel import Progress, ProgressThrottle
from learn.errors import ArgumentError, DataError
from learn.serialization import Serialized
from learn.tf2.data.sources import open_source
from learn.tf2.metrics.collection import Logs
from learn.tf2.metrics.logits import outputs_logits
from learn.tf2.options import Options
from learn.tf2.runner import TFRunner
from learn.tf2.state import TrainState
from orca.automl._metrics import Scorer
from orca.automl._objective import SCORE, Goal
from orca.learn.tf2 import Estimator


class KerasKit:
    compiles_metrics = True

    def __init__(self, model_creator: Any, **settings: Any) -> None:
        if model_creator is None:
            raise ArgumentError("AutoEstimator.from_keras needs model_creator=, and got None.")
        self.plain = partial(Estimator.from_keras, model_creator=model_creator, **settings)

    def scoring(self, goal: Goal) -> Estimator:
        estimator = self.plain()
        if goal.scorer is not None:
            manager, runner = (
                estimator._manager,
                partial(_ScoringRunner, Serialized.of(goal.scorer)),
            )
            manager.factory = replace(manager.factory, runner=runner)
        return estimator

    def inputs(self, data: Any, validation_data: Any) -> tuple[Any, Any]:
        return data, data if validation_data is None else validation_data


class _ScoringRunner(TFRunner):
    """Keras's metrics are sums, which a median is not. So it predicts the validation rows too."""

    def __init__(self, scorer: Serialized[Scorer], *args: Any, **named: Any) -> None:
        super().__init__(*args, **named)
        self._scorer = scorer.open()
        self._validation: Feed | None = None
        self._source: BatchSource[Any] | None = None

    def fit(self, train: Feed, validation: Any, options: Options, attempt: Any = None) -> Any:
        self._validation = validation
        try:
            return super().fit(train, validation, options, attempt)
        finally:  # an idle worker must not keep the rows alive
            self._validation = self._source = None

    def score_epoch(self, state: TrainState, logs: Logs) -> Logs:
        metric = self._scorer.metric
        if not callable(metric) and f"val_{metric}" in logs:
            return {}
        by_rank = state.strategy.all_gather_objects(self._predicted(state))
        batches = [batch for own in by_rank for batch in own]
        return {f"val_{SCORE}": self._scorer(batches, from_logits=outputs_logits(self.model))}

    def _predicted(self, state: TrainState) -> list[tuple[Any, Any]]:
        assert self._validation is not None
        self._source = self._source or open_source(state, self._validation)
        batches, pace = [], ProgressThrottle()
        for share in self._source.epoch(0):
            if not isinstance(share.batch, tuple) or len(share.batch) < 2:
                raise DataError("The metric needs labels. Pass label_cols=, or batches of (x, y).")
            if share.rows:
                pair = share.batch[1], state.steps.predict(share.batch[0])
                batches.append(tf.nest.map_structure(np.asarray, pair))
            if pace.is_due():
                state.channel.send(Progress())
        return batches
