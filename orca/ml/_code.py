"""Pickles the user's code so that a later release of orca can open it."""

from __future__ import annotations

import io
import pickle
import pkgutil
import sys
from dataclasses import dataclass, field
from types import CodeType, FunctionType
from typing import Any

import cloudpickle

from learn.errors import CheckpointError
from learn.serialization import Serialized
from orca.data import storage
from orca.data._storage.location import Location

PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"

_OWN_PACKAGES = ("orca", "learn", "ray_context")
# The modules from which users import the orca classes that their code may refer to. A pickle names
# such a class by this public path, since the private module that defines it may move. These paths
# are therefore part of the stored format.
_PUBLIC_MODULES = (
    "orca",
    "orca.errors",
    "orca.learn.metrics",
    "orca.learn.pytorch",
    "orca.learn.pytorch.callbacks",
    "orca.learn.pytorch.pytorch_metrics",
    "orca.learn.tf2.callbacks",
)


@dataclass(frozen=True)
class PickledCode:
    """A pickled dict of the user's creators, config and similar objects."""

    content: bytes = field(repr=False)
    python: str | None  # The Python version of any bytecode in the pickle.

    @staticmethod
    def of(parts: dict[str, Any]) -> PickledCode:
        pickler = _Pickler(buffer := io.BytesIO(), protocol=5)
        try:
            pickler.dump(parts)
        except Exception:
            Serialized.of(parts)  # This raises an error that names the unpicklable variable.
            raise
        return PickledCode(buffer.getvalue(), PYTHON if pickler.has_bytecode else None)

    def load(self, source: str = "The model") -> dict[str, Any]:
        """Unpickles the dict. `source` names its origin in error messages."""
        if self.python not in (None, PYTHON):  # Another version's bytecode can crash the process.
            raise CheckpointError(
                f"{source} holds functions or classes as Python {self.python}'s bytecode, and this "
                f"is Python {PYTHON}. Load it with {self.python}. A stage whose code is all in "
                "modules that can be imported, with no lambda, loads in any version."
            )
        try:
            return pickle.loads(self.content)
        except (ImportError, AttributeError) as error:
            raise CheckpointError(
                f"{source} needs code that cannot be imported: {error}. Install it, or put it on "
                "the path, here and on Spark's executors."
            ) from error


class _Pickler(cloudpickle.Pickler):
    """Refers to orca's classes only by public paths, and notes whether it pickled bytecode."""

    has_bytecode = False

    def reducer_override(self, obj: Any) -> Any:
        self.has_bytecode |= isinstance(obj, CodeType)
        if isinstance(obj, type | FunctionType) and (name := _public_name(obj)):
            return pkgutil.resolve_name, (name,)
        if isinstance(obj, Location):
            return storage.resolve, (str(obj),)  # This function's path is stored too.
        # A stock metric is stored as its constructor call, because its state has private classes.
        if _public_name(type(obj)) and hasattr(obj, "constructor_call"):
            return obj.constructor_call, ()
        return super().reducer_override(obj)


def _public_name(obj: type | FunctionType) -> str | None:
    """Returns "module:name" for a public class or function of orca's, and otherwise None."""
    if str(obj.__module__).partition(".")[0] in _OWN_PACKAGES:
        for path in _PUBLIC_MODULES:
            if path in sys.modules and vars(sys.modules[path]).get(obj.__name__) is obj:
                return f"{path}:{obj.__name__}"
    return None
