"""Whole Keras programs: on real data, without the other framework, and beside it."""

import os
import subprocess
import sys

import pytest

from tests.programs.conftest import example, run

KERAS = """
def make(config):
    import keras
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    return model

from orca.learn.tf2 import Estimator
ours = Estimator.from_keras(model_creator=make, workers_per_node=2)
losses = ours.fit((x, x), 2, verbose=0)["loss"]
assert losses[1] < losses[0] and ours.get_model()(x).shape == x.shape
"""
TORCH = """
import torch
from orca.learn.pytorch import Estimator
theirs = Estimator.from_torch(
    model=torch.nn.Linear(1, 1), optimizer=torch.optim.SGD, loss=torch.nn.MSELoss
)
first, second = theirs.fit((x, x), 2)
assert second["train_loss"] < first["train_loss"]
"""
START = """
import numpy as np
from orca import init_orca_context
init_orca_context(runtime="ray", cores=2)
x = np.linspace(0, 1, 8)[:, None]
"""
HIDE = """
from importlib.machinery import PathFinder
find = PathFinder.find_spec
PathFinder.find_spec = lambda name, *rest: None if name in {modules!r} else find(name, *rest)
"""


def without(folder, *modules):
    """An environment in which no process, driver or worker, finds these modules."""
    (folder / "sitecustomize.py").write_text(HIDE.format(modules=modules))
    ours = {name: value for name, value in os.environ.items() if not name.startswith("TF_")}
    return ours | {"PYTHONPATH": str(folder)}


@pytest.mark.slow
def test_keras_needs_no_torch_and_prints_nothing(tmp_path):
    missing = """
try:
    import orca.learn.pytorch
except ModuleNotFoundError as error:
    print(error)
"""
    done = subprocess.run(
        [sys.executable, "-c", START + KERAS + missing],
        # On some processors TensorFlow announces oneDNN, whatever its log level.
        env=without(tmp_path, "torch", "torchmetrics") | {"TF_ENABLE_ONEDNN_OPTS": "0"},
        capture_output=True,
        text=True,
        timeout=200,
    )
    assert done.stderr == ""
    [line] = done.stdout.splitlines()
    assert line.endswith("Run `pip install 'orca-estimator[torch]'`.")


@pytest.mark.slow
def test_torch_needs_no_tensorflow(tmp_path):
    missing = """
try:
    import orca.learn.tf2
except ModuleNotFoundError as error:
    print(error)
"""
    environment = without(tmp_path, "tensorflow", "keras", "tf_keras")
    output = run(sys.executable, "-c", START + TORCH + missing, env=environment)
    assert "pip install 'orca-estimator[tensorflow]'" in output


@pytest.mark.slow
def test_both_frameworks_take_turns_in_one_program():
    again = "assert ours.fit((x, x), verbose=0)['loss'][0] < losses[1]"
    run(sys.executable, "-c", START + KERAS + TORCH + again)


@pytest.mark.slow
def test_sms_spam_from_raw_text():
    result = example("sms_spam.py", "sms_spam/SMSSpamCollection", "--keras", "tf_keras")
    assert result["rows"] == pytest.approx(5574 / 5, rel=0.1)
    assert result["accuracy"] >= 97.6
