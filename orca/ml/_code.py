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

_OURS = ("orca", "learn", "ray_context")
# Where users get the classes that their code may hold. Those are defined in private modules.
_PUBLIC = (
    "orca",
    "orca.errors",
    "orca.learn.metrics",
    "orca.learn.pytorch",
    "orca.learn.pytorch.callbacks",
    "orca.learn.pytorch.pytorch_metrics",
    "orca.learn.tf2.callbacks",
)


@dataclass(frozen=True)
class Code:
    """A pickled dict, by name, of what the user gave."""

    content: bytes = field(repr=False)
    python: str | None  # the version whose bytecode it holds, if it holds any

    @staticmethod
    def of(parts: dict[str, Any]) -> Code:
        pickler = _Pickler(buffer := io.BytesIO(), protocol=5)
        try:
            pickler.dump(parts)
        except Exception:
            Serialized.of(parts)  # says which variable is at fault
            raise
        return Code(buffer.getvalue(), PYTHON if pickler.has_bytecode else None)

    def open(self, source: str = "The model") -> dict[str, Any]:
        if self.python not in (None, PYTHON):  # another version's bytecode can crash the process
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
    has_bytecode = False

    def reducer_override(self, obj: Any) -> Any:
        self.has_bytecode |= isinstance(obj, CodeType)
        if isinstance(obj, type | FunctionType) and (name := _public_name(obj)):
            return pkgutil.resolve_name, (name,)
        if isinstance(obj, Location):
            return storage.resolve, (str(obj),)  # so that name is part of the saved format
        if _public_name(type(obj)) and hasattr(obj, "_made_by"):
            return obj._made_by, ()
        return super().reducer_override(obj)


def _public_name(thing: type | FunctionType) -> str | None:
    if str(thing.__module__).partition(".")[0] in _OURS:
        for path in _PUBLIC:
            if path in sys.modules and vars(sys.modules[path]).get(thing.__name__) is thing:
                return f"{path}:{thing.__name__}"
    return None
