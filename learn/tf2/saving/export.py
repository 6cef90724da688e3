"""Stores a Keras model for a predictor: as a `.keras` file, or else as code and the weights.

`learn.pytorch.saving.export` has the same functions for torch.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

import tensorflow as tf

from learn.data.columns import Batch, InputSignature
from learn.distributed.channel import LocalChannel
from learn.distributed.worker_info import WorkerInfo
from learn.errors import ArgumentError, CheckpointError
from learn.prediction.outputs import Output, map_arrays
from learn.prediction.tables import Predict
from learn.runner import RunnerFactory
from learn.serialization import Serialized
from learn.state.snapshot import Snapshot
from learn.step_options import StepOptions
from learn.tf2 import prediction
from learn.tf2.adapters.isolation import device_scope
from learn.tf2.adapters.library import is_compiled, is_stock, keras_of, layers_of
from learn.tf2.data.model_inputs import InputAdapter
from learn.tf2.options import Options
from learn.tf2.runner import TFRunner
from learn.tf2.saving import checkpoint, containers, keras_files
from learn.tf2.spec import KerasSpec
from learn.tf2.strategy import Strategy

MODEL_FORMAT = "keras"

_MODEL_FILE = "model.keras"
# These stock layers call whatever their configuration names. tf_keras's safe mode allows them.
_LAYERS_THAT_RUN_CODE = (
    *("Lambda", "TFSMLayer", "TorchModuleWrapper", "JaxLayer", "FlaxLayer"),
    *("TensorFlowOpLayer", "ClassMethod", "InstanceMethod"),
)
# tf_keras stores `x + y` or `tf.concat(...)` as a layer that names any function of TensorFlow's,
# such as `io.write_file`. Only those that compute a tensor from tensors are accepted.
_TENSOR_FUNCTIONS = re.compile(
    r"(compat\.v1\.)?((__operators__|math|linalg|nn|strings)\.\w+|broadcast_to|cast|clip_by_value"
    r"|concat|convert_to_tensor|einsum|expand_dims|fill|gather|gather_nd|identity|norm|one_hot|ones"
    r"|ones_like|pad|range|repeat|reshape|reverse|shape|slice|split|squeeze|stack|stop_gradient"
    r"|strided_slice|tensordot|tile|transpose|unstack|where|zeros|zeros_like)"
)


def options_with(callbacks: Any) -> Options:
    if callbacks:
        raise ArgumentError(
            "Keras's callbacks do not change predictions, so export takes none. Leave them out."
        )
    return prediction.DEFAULT_OPTIONS


def runner_to_export(factory: RunnerFactory, snapshot: Snapshot) -> Any:
    runner: Any = factory.build_single_process(snapshot, predict_only=True)
    if own := [type(layer) for layer in layers_of(runner.model) if not is_stock(type(layer))]:
        raise CheckpointError(f"The model uses the class {own[0].__name__}, which is not Keras's")
    return runner


def model_files(runner: Any, batch: Batch, other_batch: Batch) -> dict[str, bytes]:
    """Saves the model. The batches are not needed, since a Keras model declares its inputs."""
    model = runner.model
    if is_compiled(model):
        # This drops the optimizer's state, and any loss or metric that is the user's own code.
        with device_scope(has_gpu=False):
            model.compile(optimizer="sgd")
    content = keras_files.model_files(model, ".keras", include_optimizer=False)[""]
    _, config = containers.version_and_config(content)
    text = json.dumps(config)
    # An object that is registered in this process would load here, and not on a server.
    registered = (n for n in keras_of(model).utils.get_custom_objects() if json.dumps(n) in text)
    if code := _find_code(config) or next((f"the custom object {n}" for n in registered), None):
        raise CheckpointError(f"The model holds {code}")
    return {_MODEL_FILE: content}


def code_and_weights(factory: RunnerFactory, snapshot: Snapshot) -> tuple[dict[str, Any], bytes]:
    """Returns the user's objects that predicting needs, by name, and a file of the weights."""
    spec = factory.spec.open().open()
    names = ("model_creator", "compile_args_creator", "config", "registered")
    code = {
        "arguments": {name: getattr(spec, name) for name in names},
        "saved": spec.saved and vars(spec.saved) | {"source": "The exported model"},
        "precision": spec.step_options.precision,
        "horovod": factory.uses_horovod,
    }
    return code, checkpoint.to_file(replace(snapshot, metadata={}))


def runner_from_code(code: dict[str, Any], weights: bytes, source: str, threads: int | None) -> Any:
    """Builds a runner from what `code_and_weights` returned, both of which the user trusts."""
    strategy: type[Strategy] = Strategy
    if code["horovod"] and find_spec("horovod"):  # The creators may call `hvd.size()`.
        from learn.tf2.distributed.horovod import SingleProcessHorovodStrategy as strategy
    spec = KerasSpec(
        **code["arguments"],
        saved=code["saved"] and keras_files.SavedModel(**code["saved"]),
        step_options=StepOptions(precision=code["precision"]),
    )
    return TFRunner(
        Serialized.of(spec),
        strategy(WorkerInfo(threads=threads)),
        LocalChannel(),
        checkpoint.from_file(weights, source, 0, trusted=False),
    )


class KerasModel:
    """Predicts batches with the file that `model_files` made. Threads may use it at once."""

    def __init__(
        self, files: Mapping[str, bytes], input_signature: InputSignature, source: str
    ) -> None:
        content = files[_MODEL_FILE]
        if code := _find_code(containers.version_and_config(content)[1]):
            raise CheckpointError(
                f"{source} holds {code}, which export never writes without include_code=True. "
                "Someone has changed it, so export the model again."
            )
        saved = keras_files.SavedModel(source=source, files={"": content}, compile=False)
        with device_scope(has_gpu=False):
            model = saved.load()
        self.input_signature = input_signature
        self._adapter = InputAdapter(model, None)  # type: ignore[arg-type]  # Only labels need steps.
        self._call = tf.function(
            lambda x: model(x, training=False), autograph=False, reduce_retracing=True
        )

    def predicting(self, options: Any) -> AbstractContextManager[Predict]:
        return nullcontext(self._predict)

    def _predict(self, batch: Batch, rows: int) -> Output:
        with device_scope(has_gpu=False):
            return map_arrays(prediction.to_array, self._call(self._adapter.features(batch)))


def _find_code(config: Any) -> str | None:
    """Describes the first thing in a model's configuration that is not a plain part of Keras."""
    for part in _dicts_in(config):
        kind, settings = part.get("class_name"), part.get("config")
        if kind in _LAYERS_THAT_RUN_CODE:
            return f"a {kind} layer"
        if kind in ("TFOpLambda", "SlicingOpLambda") and isinstance(settings, dict):
            if not _TENSOR_FUNCTIONS.fullmatch(str(settings.get("function"))):
                return f"a call of tf.{settings.get('function')}"
        elif kind == "function" and not re.search("builtins|activations", str(part.get("module"))):
            return f"the function {settings}"
    return keras_files.find_code(config, {})


def _dicts_in(config: Any) -> Iterator[dict[str, Any]]:
    if isinstance(config, dict):
        yield config
    if isinstance(config, dict | list):
        for member in config.values() if isinstance(config, dict) else config:
            yield from _dicts_in(member)
