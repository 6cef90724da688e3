"""The model's own train, test and predict steps, each traced once for a layout of batches."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import tensorflow as tf

from learn.data.plan import derive_seed
from learn.distributed.global_batch import RowOrder
from learn.errors import ArgumentError, InputError
from learn.step_options import StepOptions
from learn.tf2.adapters.library import (
    is_keras_2,
    keras_of,
    overrides,
    trainable_as_compiled,
    weights_of,
)
from learn.tf2.adapters.patching import keeping
from learn.tf2.adapters.sandbox import Sandbox
from learn.tf2.data import layouts
from learn.tf2.data.matching import without_labels
from learn.tf2.data.slicing import sliced
from learn.tf2.distributed.batch_norm import SyncBatchNorm
from learn.tf2.distributed.exchange import Exchange
from learn.tf2.distributed.global_batch import GlobalBatch
from learn.tf2.losses import recognition
from learn.tf2.losses.added_losses import global_added_losses
from learn.tf2.losses.global_loss import on_global_batch
from learn.tf2.losses.objective import global_losses
from learn.tf2.metrics.collection import Logs, Scores
from learn.tf2.optim.accumulation import Parts
from learn.tf2.saving.changes import ChangeTracker
from learn.tf2.seeding import LayerNoise, seeded
from learn.tf2.strategy import Strategy

Kind = Literal["train", "test", "predict", "forward"]

_RANDOM_OPS = ("Random", "TruncatedNormal", "Multinomial")
_OUTSIDE_GRAPHS = tf.__internal__.autograph.control_status_ctx()


@dataclass(frozen=True)
class _Traced:
    layout: layouts.Layout
    function: Callable[..., Any]
    outputs: Any  # of a forward pass, with a shape and a dtype each
    # Where `function` runs only a part of a step, this ends the step.
    apply: Callable[..., Any] | None = None

    def takes(self, tensors: list[Any]) -> bool:
        pairs = zip(tf.nest.flatten(self.layout), tensors, strict=True)
        return all(spec.shape.is_compatible_with(tensor.shape) for spec, tensor in pairs)


class Steps:
    def __init__(
        self, model: Any, strategy: Strategy, sandbox: Sandbox, seed: int, step_options: StepOptions
    ) -> None:
        parts = step_options.accumulate_steps
        self._model, self._sandbox, self._seed = model, sandbox, seed
        self._keras, self._is_keras_2 = keras_of(model), is_keras_2(model)
        variable_type = tf.Variable if self._is_keras_2 else self._keras.Variable
        self._exchanges = {k: Exchange(strategy, k, variable_type) for k in ("train", "test")}
        self._parts = Parts(self._exchanges["train"], model, parts) if parts > 1 else None
        self._exchanges["train"] = self._parts or self._exchanges["train"]
        self._worker_info = strategy.worker_info
        self._traced: dict[tuple[Any, ...], _Traced] = {}
        self.global_batch = GlobalBatch(strategy)
        self.scores, self.noise = Scores(model, strategy, self.global_batch), LayerNoise(model)
        self.changes = ChangeTracker(model)
        self.batch_norm = SyncBatchNorm(
            model, strategy, self.global_batch, enabled=step_options.sync_batch_norm
        )
        self._gathers = recognition.needs_global_batches(model)
        # If a step combines rows, its batches and parts must not depend on the workers.
        self.combines_rows = self._gathers or self.batch_norm.is_present
        # For each kind of step, how its shares make up a global batch, and that batch's full size.
        self.batching: dict[Kind, tuple[RowOrder, int]] = {}
        self._first_step = 0  # of the pass that is being prepared
        # The traces that created weights. Repeating them builds a new model to the same point.
        self.builds: list[tuple[Kind, Any]] = []
        self.has_random_ops = False  # in the train step, with their state inside their kernels

    def run(self, kind: Kind, data: Any, rows: int, wants_stop: bool) -> tuple[Logs, bool]:
        """A train or test step. Gives its logs, and whether any worker wants to stop."""
        traced, stop = self._for(kind, data), tf.constant(wants_stop, tf.float32)
        order, step_rows = self.batching.get(kind, (self.global_batch.order, rows))
        if self._parts is None or traced.apply is None:
            logs, stop = self._run(traced, data, rows, order, stop)
            return logs, bool(stop)
        logs, consecutive = {}, self.combines_rows or self.global_batch.gathers_added_losses
        for own, place in self._parts.cut(rows, order, step_rows, consecutive=consecutive):
            count = own.stop - own.start
            found, _ = self._run(
                traced, sliced(data, own if count else slice(0, 1)), count, place, stop
            )
            logs = found if count or not logs else logs
        return logs, bool(traced.apply(tf.constant(rows, tf.float32), stop))

    def _run(
        self, traced: _Traced, data: Any, rows: int, order: RowOrder, wants_stop: tf.Tensor
    ) -> tuple[Logs, tf.Tensor]:
        """Runs a step or a part of one. With no rows, the data is a filler that leaves no trace."""
        self.global_batch.order = order
        with ExitStack() as stack:
            if not rows:
                stack.enter_context(self.scores.ignoring())
                stack.enter_context(keeping(self.batch_norm.local_statistics()))
            return traced.function(data, tf.constant(rows, tf.float32), wants_stop)

    def predict(self, x: Any) -> Any:
        return self._for("predict", x).function(x)

    def outputs_for(self, x: Any) -> Any:
        """What the model returns for such inputs: things with a shape and a dtype."""
        return self._for("forward", x).outputs

    def prepare(self, kind: Kind, data: Any, global_step: int = 0) -> None:
        """Creates the weights, optimizer slots and metrics that the step needs."""
        self.drop_stale_traces()
        self._first_step = global_step
        self._for(kind, data)

    def drop_stale_traces(self) -> None:
        """Has the steps traced again if a callback has changed a value that they have built in."""
        if self.changes.take_needs_tracing():
            self._traced.clear()

    def repeat(self, builds: list[tuple[Kind, Any]]) -> None:
        for kind, saved in builds:
            self._trace(kind, layouts.from_json(saved))
        self.builds = list(builds)  # also if the model came ready built, from a file

    def _for(self, kind: Kind, data: Any) -> _Traced:
        nesting = repr(tf.nest.map_structure(lambda t: (t.dtype.name, t.shape.rank), data))
        key = (kind, nesting)
        known = self._traced.get(key)
        if known is None or not known.takes(tf.nest.flatten(data)):
            layout = layouts.layout_of(data)
            layout = layout if known is None else layouts.widened(known.layout, layout)
            known = self._traced[key] = self._trace(kind, layout)
        return known

    def _trace(self, kind: Kind, layout: layouts.Layout) -> _Traced:
        weights, known = len(weights_of(self._model)), self._metric_counts()
        trace = self._eager if self._model.run_eagerly else self._graph
        # Raw random ops take their seeds now, and each worker's must be its own. Weights that such
        # a step creates are then taken from rank 0.
        rank = self._worker_info.rank if kind in self._exchanges else 0
        seed = derive_seed(self._seed, len(self.builds), rank)
        if kind == "train" and self._first_step:  # or a new trace would repeat the first draws
            seed = derive_seed(seed, self._first_step)
        self.noise.trace_seed = derive_seed(self._seed, len(self.builds), self._first_step)
        self.changes.notice()
        with seeded(seed), _naming(layout):
            traced = trace(kind, layout)
            if self._metric_counts() != known:  # That trace made them too late to handle them.
                traced = trace(kind, layout)
            if kind == "train" and self._parts is not None:
                traced = replace(traced, apply=self._applying(self._parts))
        self.changes.accept_values()
        if len(weights_of(self._model)) > weights:
            self.builds.append((kind, layouts.to_json(layout)))
        return traced

    def _metric_counts(self) -> tuple[int, int]:
        """Counts the metrics that a step tests, and the variables that a `compute_loss` may set."""
        is_gathered = self._worker_info.size > 1 and recognition.has_own_compute_loss(self._model)
        return len(self.scores.custom), len(self.scores.variables) if is_gathered else 0

    def _applying(self, parts: Parts) -> Callable[..., Any]:
        def apply(rows: tf.Tensor, wants_stop: tf.Tensor) -> tf.Tensor:
            with self._sandbox.entered():
                self._count("train")
                return parts.apply(rows, wants_stop)

        if self._model.run_eagerly:
            return apply
        function = tf.function(apply, autograph=False)
        return function.get_concrete_function(*[tf.TensorSpec(())] * 2)

    def _graph(self, kind: Kind, layout: layouts.Layout) -> _Traced:
        uses_xla = (
            self._worker_info.size == 1 and kind != "forward" and bool(self._model.jit_compile)
        )
        scalars = [tf.TensorSpec(())] * 2 if kind in self._exchanges else []

        def trace(*, with_xla: bool) -> Any:
            function = tf.function(partial(self._step, kind), autograph=False, jit_compile=with_xla)
            return function.get_concrete_function(layout, *scalars)

        concrete = trace(with_xla=uses_xla)
        if uses_xla and kind == "test" and self.scores.functions.calls_python:
            concrete = trace(with_xla=False)
        if kind == "train":
            kinds = (operation.type for operation in concrete.graph.get_operations())
            self.has_random_ops = any(name.startswith(_RANDOM_OPS) for name in kinds)
        return _Traced(layout, concrete, concrete.structured_outputs)

    def _eager(self, kind: Kind, layout: layouts.Layout) -> _Traced:
        outputs = None
        if kind == "forward" or (kind == "predict" and not self._model.built):
            outputs = self._step(kind, layouts.one_row_of(layout))
        return _Traced(layout, partial(self._step, kind), outputs)

    def _step(self, kind: Kind, data: Any, *scalars: tf.Tensor) -> Any:
        self.changes.check()
        try:
            return self._call_model(kind, data, *scalars)
        finally:
            self.changes.accept_structure()

    def _call_model(self, kind: Kind, data: Any, *scalars: tf.Tensor) -> Any:
        model = self._model
        with self._sandbox.entered():
            if kind == "forward":
                return self._converted(model)(data, training=False)
            if kind == "predict":
                return self._converted(model.predict_step)(without_labels(data))
            exchange, batch = self._exchanges[kind], self.global_batch
            with ExitStack() as stack:
                stack.enter_context(exchange.step(*scalars))
                stack.enter_context(self.batch_norm.synchronising(exchange.rows))
                stack.enter_context(batch.step(exchange.rows))
                stack.enter_context(global_losses(self._keras.losses.Loss, exchange, model, batch))
                stack.enter_context(self.scores.counting())
                if self._gathers:
                    stack.enter_context(self.scores.functions.attached(keeps_rows=kind == "test"))
                if not overrides(model, f"{kind}_step"):
                    stack.enter_context(global_added_losses(model, batch))
                    if self._gathers:
                        metric_state = self.scores.variables
                        stack.enter_context(on_global_batch(model, batch, self.noise, metric_state))
                stack.enter_context(self.noise.attached())
                stack.enter_context(trainable_as_compiled(model))
                logs = self._converted(getattr(model, f"{kind}_step"))(data)
        _check_weights_were_used(kind, data)
        if exchange is not self._parts:
            self._count(kind)
        return _flat(logs or {}), exchange.stop_agreed()

    def _count(self, kind: Kind) -> None:
        if self._is_keras_2:  # its TensorBoard callback numbers the batches by this
            getattr(self._model, f"_{kind}_counter").assign_add(1)

    def _converted(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """tf_keras runs a model's Python control flow through AutoGraph, and Keras 3 does not."""
        if not self._is_keras_2 or tf.executing_eagerly():
            return function
        return tf.__internal__.autograph.tf_convert(function, _OUTSIDE_GRAPHS)


def _flat(logs: Mapping[str, Any]) -> Logs:
    """In Keras 3 the compiled metrics are one metric, whose result is a dict."""
    flat: Logs = {}
    for name, value in logs.items():
        flat |= _flat(value) if isinstance(value, Mapping) else {name: value}
    return flat


def _check_weights_were_used(kind: Kind, data: Any) -> None:
    if tf.executing_eagerly() or not isinstance(data, tuple) or len(data) < 3:
        return
    if not any(weights.consumers() for weights in tf.nest.flatten(data[2])):
        raise ArgumentError(
            f"The rows' weights had no effect, since the model's {kind}_step does not use them. "
            "Pass the third item of its data to the loss as sample_weight."
        )


@contextmanager
def _naming(layout: layouts.Layout) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        shown = tf.nest.map_structure(lambda spec: f"{spec.dtype.name}{spec.shape}", layout)
        error.add_note(
            f"The model was given batches of {shown}. Their number of rows varies: use "
            "tf.shape(x)[0] for it, not x.shape[0].".replace("'", "")
        )
        raise
