"""The parts of an AutoEstimator that are specific to Keras."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from learn import metric_names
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
from orca.automl._objective import Objective
from orca.learn._estimator import trainer_of
from orca.learn._spec import EstimatorSpec
from orca.learn.tf2 import Estimator


class KerasAdapter:
    """Makes the estimators of a search."""

    has_compiled_metrics = True

    def __init__(self, model_creator: Any, **settings: Any) -> None:
        if model_creator is None:
            raise ArgumentError("AutoEstimator.from_keras needs model_creator=, but got None.")
        self.make_estimator = partial(Estimator.from_keras, model_creator=model_creator, **settings)

    def spec_for(self, objective: Objective) -> EstimatorSpec:
        """Returns the spec of an estimator that computes the search's metric."""
        spec = trainer_of(self.make_estimator()).spec
        runner = partial(_ScoringRunner, Serialized.of(objective))
        return replace(spec, factory=replace(spec.factory, runner=runner))

    def prepare_data(self, data: Any, validation_data: Any) -> tuple[Any, Any]:
        """Returns the training and validation data that the trials use."""
        return data, data if validation_data is None else validation_data


class _ScoringRunner(TFRunner):
    """A runner that predicts the validation rows after each epoch, to compute a search's metric.

    Keras's own metrics accumulate sums, which cannot express a metric such as a median. The extra
    pass is skipped if the model is compiled with the metric.
    """

    def __init__(self, objective: Serialized[Objective], *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._objective = objective.open()
        self._validation: Feed | None = None
        self._source: BatchSource[Any] | None = None

    def fit(self, train: Feed, validation: Any, options: Options, resume_point: Any = None) -> Any:
        self._validation = validation
        if self._objective.scorer is None:
            options = replace(options, search_metric=self._objective.name)
        try:
            return super().fit(train, validation, options, resume_point)
        finally:  # An idle worker must not keep the rows alive.
            self._validation = self._source = None

    def score_epoch(self, state: TrainState, logs: Logs) -> Logs:
        name, scorer = self._objective.name, self._objective.scorer
        if scorer is None or (not callable(scorer.metric) and metric_names.find(name, logs)):
            return {}
        by_rank = state.strategy.all_gather_objects(self._predict_validation(state))
        batches = [batch for rank_batches in by_rank for batch in rank_batches]
        return {name: scorer(batches, from_logits=outputs_logits(self.model))}

    def _predict_validation(self, state: TrainState) -> list[tuple[Any, Any]]:
        """Returns (labels, predictions) for each of this worker's validation batches."""
        assert self._validation is not None
        self._source = self._source or open_source(state, self._validation)
        batches, throttle = [], ProgressThrottle()
        for share in self._source.epoch(0):
            if not isinstance(share.batch, tuple) or len(share.batch) < 2:
                raise DataError(
                    "The validation data has no labels, which the search's metric needs. Pass "
                    "label_cols=, or have the data creator return batches of (x, y)."
                )
            if share.rows:
                pair = share.batch[1], state.steps.predict(share.batch[0])
                batches.append(tf.nest.map_structure(np.asarray, pair))
            if throttle.is_due():
                state.channel.send(Progress())
        return batches
