"""What Orca had and this has not, each with an error that says so."""

from collections.abc import Callable
from typing import Any, NoReturn

from learn.errors import ArgumentError

_INSTEAD = {
    'The JVM backend "bigdl"': 'Use orca.learn.pytorch with backend="ray", or orca.learn.tf2.',
    "TensorFlow 1": "Write the model in Keras, and use orca.learn.tf2.",
    "MXNet": "Write the model in PyTorch or Keras.",
    "OpenVINO": "Call its runtime in Spark's predict_batch_udf.",
    "MMCV": "Use Estimator.from_torch, with a MainCallback for the model's own step.",
    "AutoXGBoost": "Tune XGBoost's own Spark estimators.",
}
JVM = next(iter(_INSTEAD))


class LeftOutError(ArgumentError, ImportError):
    """So that a program which tries an import can catch it."""


def refuse(feature: str) -> NoReturn:
    raise LeftOutError(f"{feature} is left out of orca. {_INSTEAD[feature]}")


def refusing(feature: str) -> Callable[..., NoReturn]:
    return lambda *args, **kwargs: refuse(feature)


def refuse_backend(backend: Any) -> None:
    if backend == "bigdl":
        refuse(JVM)
