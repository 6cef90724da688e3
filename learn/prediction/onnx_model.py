"""Runs an exported torch model with onnxruntime. It needs neither torch nor the model's code."""

from __future__ import annotations

import json
import os
import tempfile
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

from learn.data.columns import Batch, InputSignature
from learn.errors import DataError
from learn.prediction.outputs import Output, arrays_of, with_arrays, without_unit_axes
from learn.prediction.tables import Predict

MODEL_FILE = "model.onnx"
# An ONNX file cannot exceed 2 GB, so a large model's weights are in this second file.
WEIGHTS_FILE = "model.onnx.data"
# This entry of the model's metadata lists [input, axis, shortest, longest] for each dynamic length.
# A model whose code branches on a length was traced for only one branch, which ONNX does not check.
LENGTHS_KEY = "orca.lengths"
_ONLY_FATAL_LOGS = 4  # onnxruntime would also print each error that it raises.


def disable_telemetry() -> None:
    """Stops onnxruntime from reporting to Microsoft, as its official builds do by default.

    It must be called before onnxruntime is first imported.
    """
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")


class OnnxModel:
    """Predicts batches as the torch runner did. Any number of threads may use it at once."""

    def __init__(
        self,
        files: Mapping[str, bytes],
        input_signature: InputSignature,
        structure: Output,
        threads: int | None = None,
    ) -> None:
        """`structure` is any output of the model, from which its lists and dicts are taken."""
        disable_telemetry()
        import onnxruntime

        self.input_signature, self._structure = input_signature, structure
        options = onnxruntime.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = _ONLY_FATAL_LOGS, threads or 0
        providers = ["CPUExecutionProvider"]
        if WEIGHTS_FILE not in files:
            self._session = onnxruntime.InferenceSession(files[MODEL_FILE], options, providers)
        else:
            with tempfile.TemporaryDirectory(prefix="orca-") as folder:
                for name in (MODEL_FILE, WEIGHTS_FILE):
                    Path(folder, name).write_bytes(files[name])
                path = os.path.join(folder, MODEL_FILE)
                self._session = onnxruntime.InferenceSession(path, options, providers)
        self._input_names = [each.name for each in self._session.get_inputs()]
        metadata = self._session.get_modelmeta().custom_metadata_map
        self._lengths = json.loads(metadata.get(LENGTHS_KEY, "[]"))

    def predicting(self, options: Any) -> AbstractContextManager[Predict]:
        return nullcontext(self._predict)

    def _predict(self, batch: Batch, rows: int) -> Output:
        features = arrays_of(batch.features)
        for number, axis, shortest, longest in self._lengths:
            if not shortest <= (length := features[number].shape[axis]) <= (longest or length):
                limit = f"at least {shortest}" if length < shortest else f"at most {longest}"
                raise DataError(
                    f"The exported model takes arrays whose length is {limit}, and these rows have "
                    f"the length {length}. Pad or cut them, or export with include_code=True."
                )
        inputs = dict(zip(self._input_names, features, strict=True))
        try:
            arrays = self._session.run(None, inputs)
        except Exception as error:  # onnxruntime's errors have no base class of their own.
            raise DataError(
                f"The exported model fails on these rows: {error}\nCheck that each id is one that "
                "the model has, and that arrays have lengths that it accepts."
            ) from None
        return with_arrays(self._structure, (without_unit_axes(array, rows) for array in arrays))
