"""Owns one worker's Keras model, a plain local one, and keeps it in step with its peers'."""

from __future__ import annotations

import itertools
import numbers
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import Any

import numpy as np
import tensorflow as tf

from learn.data.batches import BatchSource, CreatorFeed, Feed
from learn.data.columns import Batch
from learn.data.plan import derive_seed
from learn.distributed.channel import Channel, Progress, ProgressThrottle
from learn.distributed.global_batch import RowOrder
from learn.errors import ArgumentError, DataError
from learn.prediction.outputs import Array, Output, Ragged, map_arrays
from learn.serialization import Serialized
from learn.state.resume_point import ResumePoint
from learn.state.snapshot import Snapshot, StateHandle
from learn.tf2.adapters.library import is_compiled
from learn.tf2.adapters.sandbox import Sandbox
from learn.tf2.callbacks import Callbacks
from learn.tf2.data import devices
from learn.tf2.data.model_inputs import Feeder
from learn.tf2.data.sources import open_source
from learn.tf2.distributed import replicas
from learn.tf2.loop import Loop, Options
from learn.tf2.metrics.collection import Logs
from learn.tf2.optim import precision
from learn.tf2.saving import checkpoint, model_state
from learn.tf2.seeding import seeded
from learn.tf2.spec import KerasSpec
from learn.tf2.steps import Kind, Steps
from learn.tf2.strategy import Strategy
from learn.tf2.training import Training


class TFRunner:
    def __init__(
        self,
        sealed: Serialized[KerasSpec],
        strategy: Strategy,
        channel: Channel,
        snapshot: Snapshot,
        *,
        predict_only: bool = False,
    ) -> None:
        self.strategy, self.channel, self.worker_info = strategy, channel, strategy.worker_info
        self.seed, self._history = snapshot.seed, snapshot.history
        self.epoch, self.global_step = snapshot.epoch, snapshot.global_step
        self._prepared: set[Kind] = set()

        spec, sandbox = sealed.open(), Sandbox(has_gpu=self.worker_info.has_gpu)
        threads = {"inter_op_parallelism": 1, "intra_op_parallelism": self.worker_info.threads or 0}
        self.config = spec.config | threads
        precision.set_policy(spec.step_options, sandbox)
        with seeded(self.seed), sandbox.entered(), strategy.communicating():
            self.model = spec.build_model(self.config)
        precision.apply(spec.step_options, self.model)
        self.steps = Steps(self.model, strategy, sandbox, self.seed, spec.step_options)
        self.feeder = Feeder(self.model, self.steps)  # first, while the model is as declared
        self.input_signature = self.feeder.input_signature
        saved = checkpoint.state_of(snapshot)
        self.origin = saved.origin or model_state.origin_of(self.model)
        with strategy.communicating(), devices.placement(has_gpu=self.worker_info.has_gpu):
            model_state.restore(self.model, self.steps, saved)
            if snapshot.state is None:  # a creator may draw from a generator that is not seeded
                replicas.share_vocabularies(self.model, strategy)
                replicas.share_variables(self.model, strategy)

    def fit(
        self,
        train: Feed,
        validation: Feed | None,
        options: Options,
        resume_point: ResumePoint | None = None,
    ) -> list[Logs]:
        self._check("fit")
        with self.steps.global_batch.raising(), self.strategy.communicating():
            source = self._open(train, options, options.steps, training=True)
            checked = None
            if validation is not None:
                checked = self._open(validation, options, options.validation_steps)
            return Training(self, options, source.steps, resume_point or ResumePoint()).fit(
                source, checked
            )

    def evaluate(self, feed: Feed, options: Options) -> Logs:
        self._check("evaluate")
        with self.steps.global_batch.raising(), self.strategy.communicating():
            source = self._open(feed, options, options.steps)
            return Loop(self, options, source.steps).evaluate(source)

    @contextmanager
    def predicting(self, options: Options) -> Iterator[Callable[[Batch, int], Output]]:
        given = self.strategy.adopt(options.callbacks)
        callbacks = Callbacks(given, self.model, self.worker_info.rank, self.channel)
        hooks, numbers, pace = callbacks.keras, itertools.count(), ProgressThrottle()

        def predict(batch: Batch, rows: int) -> Output:
            hooks.on_predict_batch_begin(number := next(numbers))
            outputs = self.steps.predict(self.feeder.features(batch))
            hooks.on_predict_batch_end(number, {"outputs": outputs})
            if pace.is_due():
                self.channel.send(Progress(step=number + 1))
            return map_arrays(_to_array, outputs)

        with closing(callbacks), devices.placement(has_gpu=self.worker_info.has_gpu):
            hooks.on_predict_begin()
            self.steps.drop_stale_traces()
            yield predict
            hooks.on_predict_end()

    def snapshot(self) -> Snapshot:
        return Snapshot(
            seed=self.seed,
            epoch=self.epoch,
            global_step=self.global_step,
            history=self._history,
            state=StateHandle(
                checkpoint.pack(model_state.capture(self.model, self.steps, self.origin))
            ),
        )

    def build(self, sample_input: Any) -> None:
        """Creates the weights of a model that has none until it is called."""
        is_rows = isinstance(sample_input, list) and not hasattr(sample_input[0], "shape")
        x = np.asarray(sample_input) if is_rows else sample_input
        self.steps.outputs_for(tf.nest.map_structure(tf.convert_to_tensor, x))

    def close(self) -> None:
        self.strategy.close()

    # For the loop.

    def prepare(self, kind: Kind, data: Any, seed: int) -> None:
        """Before the first step of a pass."""
        self.steps.prepare(kind, data, self.global_step)
        if kind not in self._prepared:  # tracing may have created weights, and layers
            self._prepared.add(kind)
            replicas.check_model(self.model, self.worker_info.size)
            self.steps.batch_norm.check()
            replicas.share_variables(self.model, self.strategy)
        self.steps.noise.reseed(seed, derive_seed(self.seed, self.global_step))

    def check_weights(self) -> None:
        """Raises if the workers' weights have come apart. All ranks must call it together."""
        replicas.check_weights(self.model, self.strategy, self.steps.batch_norm.statistics())

    def end_epoch(self, logs: Logs) -> None:
        self.epoch += 1
        plain = {name: float(v) for name, v in logs.items() if isinstance(v, numbers.Real)}
        self._history += ({"epoch": self.epoch} | plain,)

    def restore(self, snapshot: Snapshot) -> None:
        self.epoch, self.global_step = snapshot.epoch, snapshot.global_step
        self._history, saved = snapshot.history, checkpoint.state_of(snapshot)
        self.origin = saved.origin or self.origin
        model_state.restore(self.model, self.steps, saved)

    def _check(self, call: str) -> None:
        if not is_compiled(self.model):
            raise ArgumentError(
                f"{call} needs a compiled model. Call model.compile() in model_creator, or pass "
                "compile_args_creator= to from_keras."
            )
        replicas.check_model(self.model, self.worker_info.size)

    def _open(
        self, feed: Feed, options: Options, steps: int | None, *, training: bool = False
    ) -> BatchSource[Any]:
        order = RowOrder(interleaved=not isinstance(feed, CreatorFeed))
        self.steps.batching["train" if training else "test"] = order, feed.batch_size
        return open_source(
            feed, self, training=training, steps=steps, data_config=options.data_config
        )


def _to_array(output: Any) -> Array:
    if isinstance(output, tf.RaggedTensor) and None not in output.shape[2:].as_list():
        is_nested = isinstance(output.values, tf.RaggedTensor)
        values: Any = _to_array(output.values.to_tensor() if is_nested else output.values)
        rows = np.split(values, output.row_splits.numpy()[1:-1])
        return Ragged.of(rows, (None, *values.shape[1:]), values.dtype)
    if not isinstance(output, tf.Tensor):
        raise DataError(
            f"The model returned a {type(output).__name__} among its outputs. predict takes dense "
            "tensors and tensors with one ragged axis, alone or in lists and dicts."
        )
    is_narrow = output.dtype in (tf.float16, tf.bfloat16)
    return np.asarray((tf.cast(output, tf.float32) if is_narrow else output).numpy())
