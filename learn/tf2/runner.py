"""The object that the driver calls on each worker to train, evaluate and run a Keras model."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf

from learn.data.batches import Feed
from learn.data.columns import Batch
from learn.distributed.channel import Channel
from learn.errors import ArgumentError
from learn.prediction.outputs import Output
from learn.serialization import Serialized
from learn.state.resume_point import ResumePoint
from learn.state.snapshot import Snapshot
from learn.tf2 import loop, prediction
from learn.tf2.adapters.isolation import KerasGlobals, device_scope
from learn.tf2.adapters.library import is_compiled
from learn.tf2.callbacks import CallbackList
from learn.tf2.data.model_inputs import InputAdapter
from learn.tf2.data.sources import open_source
from learn.tf2.distributed import replicas
from learn.tf2.metrics.collection import Logs
from learn.tf2.optim import precision
from learn.tf2.options import Options
from learn.tf2.saving import model_state
from learn.tf2.seeding import seeded
from learn.tf2.spec import KerasSpec
from learn.tf2.state import TrainProgress, TrainState
from learn.tf2.steps import StepFunctions
from learn.tf2.strategy import Strategy
from learn.tf2.validation import evaluate


class TFRunner:
    """Builds one worker's Keras model from the user's creators and a snapshot, and owns it.

    It implements `learn.runner.Runner`. The driver and Spark's tasks also build one, with the
    single-process strategy, to save, load and predict.
    """

    def __init__(
        self,
        serialized_spec: Serialized[KerasSpec],
        strategy: Strategy,
        channel: Channel,
        snapshot: Snapshot,
        *,
        predict_only: bool = False,  # It has no effect here, because the creator compiles.
    ) -> None:
        spec, worker_info = serialized_spec.open(), strategy.worker_info
        keras_globals = KerasGlobals(has_gpu=worker_info.has_gpu)
        threads = {"inter_op_parallelism": 1, "intra_op_parallelism": worker_info.threads or 0}
        config = spec.config | threads

        precision.set_policy(spec.step_options, keras_globals)
        with seeded(snapshot.seed), keras_globals.scope(), strategy.scope():
            model = self.model = spec.build_model(config)
        precision.configure_optimizers(spec.step_options, model)
        steps = StepFunctions(model, strategy, keras_globals, snapshot.seed, spec.step_options)
        # This must see the model as it was declared. Restoring may build it and so add inputs.
        input_adapter = InputAdapter(model, steps)
        self.input_signature = input_adapter.input_signature
        self.state = TrainState(
            model=model,
            steps=steps,
            input_adapter=input_adapter,
            strategy=strategy,
            channel=channel,
            config=config,
            seed=snapshot.seed,
            progress=TrainProgress(origin=model_state.origin_of(model)),
        )

        with strategy.scope(), device_scope(has_gpu=worker_info.has_gpu):
            self.state.restore(snapshot)
            if snapshot.state is None:  # The creator may have used a generator that is not seeded.
                replicas.broadcast_vocabularies(model, strategy)
                replicas.broadcast_variables(model, strategy)

    def fit(
        self,
        train: Feed,
        validation: Feed | None,
        options: Options,
        resume_point: ResumePoint | None = None,
    ) -> list[Logs]:
        """Returns the logs and statistics of each epoch that this attempt finishes."""
        self._check_model("fit")
        state = replace(
            self.state,
            options=options,
            resume_point=resume_point or ResumePoint(),
            score_epoch=self.score_epoch,
        )
        with state.steps.global_batch.unwrapping_errors(), state.strategy.scope():
            batches = loop.Batches(open_source(state, train, options.steps, training=True))
            if validation is not None:
                batches.validation = open_source(state, validation, options.validation_steps)
            with closing(_callbacks(state, batches.train.steps)) as callbacks:
                return loop.train(state, batches, callbacks)

    def score_epoch(self, state: TrainState, logs: Logs) -> Logs:
        """Returns further entries for the history of an epoch that has ended with these logs.

        Tuning overrides it to add a metric that the model was not compiled with. All ranks call
        it together.
        """
        return {}

    def evaluate(self, feed: Feed, options: Options) -> Logs:
        """Returns the loss and the metrics over the rows of all workers."""
        self._check_model("evaluate")
        state = replace(self.state, options=options)
        with state.steps.global_batch.unwrapping_errors(), state.strategy.scope():
            source = open_source(state, feed, options.steps)
            with closing(_callbacks(state, source.steps)) as callbacks:
                return evaluate(state, source, callbacks)

    @contextmanager
    def predicting(self, options: Options) -> Iterator[Callable[[Batch, int], Output]]:
        """Yields a function that predicts one batch."""
        state = replace(self.state, options=options)
        callbacks = CallbackList(options.callbacks, state.model, state.strategy, state.channel)
        with closing(callbacks), prediction.predicting(state, callbacks) as predict:
            yield predict

    def snapshot(self) -> Snapshot:
        return self.state.snapshot()

    def build(self, sample_input: Any) -> None:
        """Creates the weights of a model that has none until it is called."""
        is_rows = isinstance(sample_input, list) and not hasattr(sample_input[0], "shape")
        x = np.asarray(sample_input) if is_rows else sample_input
        self.state.steps.output_specs(tf.nest.map_structure(tf.convert_to_tensor, x))

    def close(self) -> None:
        self.state.strategy.close()

    def _check_model(self, call: str) -> None:
        if not is_compiled(self.model):
            raise ArgumentError(
                f"{call} needs a compiled model. Call model.compile() in model_creator, or pass "
                "compile_args_creator= to from_keras."
            )
        replicas.check_model(self.model, self.state.strategy.worker_info.size)


def _callbacks(state: TrainState, steps: int | None) -> CallbackList:
    """Returns the callbacks of a fit or an evaluation, with the `params` that Keras gives them."""
    options = state.options
    params = {"verbose": options.verbose, "epochs": options.epochs.stop, "steps": steps}
    return CallbackList(options.callbacks, state.model, state.strategy, state.channel, **params)
