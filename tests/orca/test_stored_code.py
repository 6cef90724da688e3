"""Tests how a stage pickles the user's code."""

import pickletools
import threading
from functools import partial

import pytest
from torch import nn

from learn.state.stored_code import PYTHON, PickledCode
from orca.errors import ArgumentError, CheckpointError
from orca.learn.metrics import Accuracy
from orca.learn.pytorch import TrainingOperator, callbacks, pytorch_metrics
from orca.learn.pytorch.callbacks import Callback, EarlyStopping
from orca.ml import TorchEstimator


def test_saved_metrics_and_callbacks_hold_no_private_class(tmp_path):
    objects = [getattr(pytorch_metrics, n)() for n in pytorch_metrics.__all__]
    objects += [callbacks.TensorBoardCallback(tmp_path), callbacks.MaxstepsCallback(1)]
    objects += [callbacks.ModelCheckpoint(tmp_path), pytorch_metrics.Accuracy(from_logits=True)]
    code = PickledCode.of({"all": objects})
    texts = [arg for _, arg, _ in pickletools.genops(code.content) if isinstance(arg, str)]
    ours = {text for text in texts if text.startswith(("orca.", "learn.")) and ":" not in text}
    assert ours == {"orca.data.storage"}
    *_, saver, metric = code.load()["all"]
    assert (str(saver._folder), metric.metric.from_logits) == (str(tmp_path), True)


def test_saved_code_names_only_orcas_public_classes():
    class Hook(Callback):
        pass

    class Operator(TrainingOperator):
        pass

    code = PickledCode.of({"all": [Hook(), Operator, Accuracy(), EarlyStopping(patience=4)]})
    texts = [arg for _, arg, _ in pickletools.genops(code.content) if isinstance(arg, str)]
    assert {text for text in texts if text.startswith(("orca.", "learn.", "ray_context."))} == {
        "orca.learn.metrics:Accuracy",
        "orca.learn.pytorch:TrainingOperator",
        "orca.learn.pytorch.callbacks:Callback",
        "orca.learn.pytorch.callbacks:EarlyStopping",
    }
    hook, _, metric, stopping = code.load()["all"]
    assert (isinstance(hook, Callback), type(metric), stopping.patience) == (True, Accuracy, 4)


def test_only_bytecode_ties_code_to_a_python():
    assert PickledCode.of({"model": partial(nn.Linear, 2, 1)}).python is None
    code = PickledCode.of({"model": lambda: 1})
    assert code.python == PYTHON
    with pytest.raises(CheckpointError, match=r"Python 3\.4's bytecode.*Load it with 3\.4"):
        PickledCode(code.content, "3.4").load()


def test_code_that_cannot_be_pickled_or_imported_is_named():
    lock = threading.Lock()
    with pytest.raises(ArgumentError, match="'lock', a lock"):
        TorchEstimator(model=lambda config: lock).write()
    with pytest.raises(CheckpointError, match="cannot be imported: No module named 'gone'"):
        PickledCode(b"cgone\nmodel\n.", None).load()
