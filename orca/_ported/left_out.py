"""Raises an error that names the alternative for each BigDL Orca feature that is left out."""

from collections.abc import Callable
from typing import Any, NoReturn

from learn.errors import ArgumentError

_JVM_BACKEND = 'The JVM backend "bigdl"'
_ALTERNATIVES = {
    _JVM_BACKEND: 'Use orca.learn.pytorch with backend="ray", or orca.learn.tf2.',
    "TensorFlow 1": "Write the model in Keras, and use orca.learn.tf2.",
    "MXNet": "Write the model in PyTorch or Keras.",
    "OpenVINO": "Run the model with its own library inside Spark's predict_batch_udf.",
    "MMCV": "Use Estimator.from_torch, with a MainCallback for the model's own step.",
    "AutoXGBoost": "Tune XGBoost's own Spark estimators.",
}


class LeftOutError(ArgumentError, ImportError):
    """A feature is left out. It is also an ImportError, for programs that try an import."""


def refuse(feature: str) -> NoReturn:
    raise LeftOutError(f"{feature} is left out of orca. {_ALTERNATIVES[feature]}")


def refusing(feature: str) -> Callable[..., NoReturn]:
    """Returns a function that takes any arguments and raises LeftOutError."""
    return lambda *args, **kwargs: refuse(feature)


def refuse_backend(backend: Any) -> None:
    if backend == "bigdl":
        refuse(_JVM_BACKEND)
