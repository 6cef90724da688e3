"""Pickles the user's code and objects for a file, so that a later release of orca can open it.

An ordinary pickle names a class or a function by the module that defines it, and orca's private
modules may move. Every format that stores a pickle therefore uses `Pickler`, which names them by
the public modules that users import them from. `orca/_ported/paths.py` lists the private paths that
earlier releases have stored.
"""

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

PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"

_OWN_PACKAGES = ("orca", "learn", "ray_context")


@dataclass(frozen=True)
class PickledCode:
    """A pickle of the user's creators, functions, config and similar objects."""

    content: bytes = field(repr=False)
    python: str | None  # The Python version of any bytecode in the pickle.

    @staticmethod
    def of(value: Any) -> PickledCode:
        pickler = _CodePickler(buffer := io.BytesIO(), protocol=5)
        try:
            pickler.dump(value)
        except Exception:
            Serialized.of(value)  # This raises an error that names the unpicklable variable.
            raise
        return PickledCode(buffer.getvalue(), PYTHON if pickler.has_bytecode else None)

    def load(self, source: str = "The model") -> Any:
        """Unpickles the value. `source` names its origin in error messages."""
        if self.python not in (None, PYTHON):  # Another version's bytecode can crash the process.
            raise CheckpointError(
                f"{source} holds functions or classes as Python {self.python}'s bytecode, and this "
                f"is Python {PYTHON}. Load it with {self.python}, or save it again with all of its "
                "code in modules that can be imported, and with no lambda."
            )
        try:
            return pickle.loads(self.content)
        except (ImportError, AttributeError) as error:
            raise CheckpointError(
                f"{source} needs code that cannot be imported: {error}. Install it, or put it on "
                "the import path, wherever the model runs."
            ) from error


class Pickler(cloudpickle.Pickler):
    """A cloudpickle that refers to orca's classes and functions by their public paths."""

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, type | FunctionType) and (name := _public_name(obj)):
            return pkgutil.resolve_name, (name,)
        # `learn` cannot import orca, and no Location exists before this module has been imported.
        storage = sys.modules.get("orca.data.storage")
        if storage is not None and type(obj) is storage.Location:
            return storage.resolve, (str(obj),)
        return super().reducer_override(obj)


class _CodePickler(Pickler):
    """Also leaves out what a metric has accumulated, and notes whether it pickled bytecode."""

    has_bytecode = False

    def reducer_override(self, obj: Any) -> Any:
        self.has_bytecode |= isinstance(obj, CodeType)
        # A stock metric is stored as its constructor call, because its state has private classes.
        if _public_name(type(obj)) and hasattr(obj, "constructor_call"):
            return obj.constructor_call, ()
        return super().reducer_override(obj)


def _public_name(obj: type | FunctionType) -> str | None:
    """Returns "module:name" for a public class or function of orca's, and otherwise None."""
    if str(obj.__module__).partition(".")[0] not in _OWN_PACKAGES:
        return None
    name = obj.__name__
    paths = [path for path in list(sys.modules) if path.partition(".")[0] == "orca"]
    for path in sorted(paths, key=len):
        module = sys.modules[path]
        # A module offers the names in `__all__`, and those that its `__getattr__` provides.
        members = getattr(module, "__dict__", {})
        is_offered = name in members.get("__all__", ()) or name not in members
        if "._" not in path and is_offered and getattr(module, name, None) is obj:
            return f"{path}:{name}"
    return None
