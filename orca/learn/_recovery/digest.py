"""Hashes the user's values and code, so that equal programs give equal hashes in any process.

A pickle cannot serve for this. It holds file names, line numbers and addresses, and it refers to an
importable function by name alone.
"""

import copyreg
import dis
import hashlib
import importlib.util
import sys
from argparse import Namespace
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any, cast

import numpy as np

_OWN_PACKAGES = ("orca", "learn", "ray_context")
# Objects of these classes count by their type alone. Their state differs in every process, unless
# the program seeds them.
_RANDOM_GENERATORS = ("Random", "RandomState", "Generator")


def digest(value: Any) -> str:
    """Returns a hash of the value, and of all the code and values that it refers to."""
    hasher = _Hasher()
    found = hasher.hash(value)
    if hasher.has_namespace and hasher.names and hasher.names.isdisjoint(("vars", "getattr")):
        # Code that reads `args.path` does not depend on `args.resume` or `args.epochs`.
        found = _Hasher(only_arguments=hasher.names).hash(value)
    return found.hex()[:16]


def names_used_by(value: Any) -> set[str]:
    """Returns the attributes and globals that the user's code in the value refers to."""
    hasher = _Hasher()
    hasher.hash(value)
    return hasher.names


class _Hasher:
    """Hashes a value recursively, and collects the names that the code in it uses."""

    def __init__(self, only_arguments: set[str] | None = None) -> None:
        """With `only_arguments`, an argparse Namespace counts only by those of its arguments."""
        self.names: set[str] = set()
        self.has_namespace = False
        self._only_arguments = only_arguments
        # The hashes so far, by id. Each entry keeps its object alive, so that the id is not reused.
        self._known: dict[int, tuple[Any, bytes]] = {}

    def hash(self, value: Any) -> bytes:
        if isinstance(value, bytes):
            return hashlib.sha256(value).digest()
        if type(value) in (str, int, float, complex, bool, type(None)):
            return self.hash(repr(value).encode())
        if id(value) not in self._known:
            self._known[id(value)] = value, b"cycle"
            total = hashlib.sha256(type(value).__name__.encode())
            with suppress(Exception):  # an object such as a lock or a file counts by its type alone
                for part in self._parts(value):
                    total.update(self.hash(part))
            self._known[id(value)] = value, total.digest()
        return self._known[id(value)][1]

    def _parts(self, value: Any) -> Iterator[Any]:
        """Yields the values whose hashes make up this value's hash."""
        if type(value) in (list, tuple):
            yield from value
        elif isinstance(value, Mapping):
            yield from sorted(self.hash(key) + self.hash(item) for key, item in value.items())
        elif isinstance(value, set | frozenset):
            yield from sorted(map(self.hash, value))
        elif isinstance(value, Namespace):
            self.has_namespace, wanted = True, self._only_arguments or vars(value)
            yield {name: item for name, item in vars(value).items() if name in wanted}
        elif type(value).__name__ in _RANDOM_GENERATORS and _is_library(type(value).__module__):
            return
        elif isinstance(value, CodeType):
            self.names.update(value.co_names)
            yield from (value.co_code, value.co_consts, value.co_names, value.co_varnames)
        elif isinstance(value, FunctionType):
            yield from _function_parts(value)
        elif isinstance(value, type):
            yield from _class_parts(value)
        elif isinstance(value, ModuleType):
            yield value.__name__
        elif isinstance(value, staticmethod | classmethod):
            yield value.__func__
        elif isinstance(value, property):
            yield from (value.fget, value.fset)
        elif isinstance(value, cached_property):
            yield value.func
        elif isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ())):
            tensor = cast(Any, value).detach().cpu().to_dense()
            yield (tensor.float() if "bfloat16" in str(tensor.dtype) else tensor).numpy()
        elif hasattr(type(value), "__array__"):
            array = np.asarray(value)
            array = array + 0 if array.dtype.kind == "f" else array  # This turns -0.0 into 0.0.
            content = array.tolist() if array.dtype.hasobject else array.tobytes()
            yield from (array.dtype.str, array.shape, content, getattr(value, "axes", None))
        else:
            yield getattr(value, "__wrapped__", None)  # a decorator's object may pickle by name
            reduce = copyreg.dispatch_table.get(type(value))
            reduced = reduce(value) if reduce else value.__reduce_ex__(4)
            yield from (list(part) if isinstance(part, Iterator) else part for part in reduced)


def _function_parts(function: FunctionType) -> Iterator[Any]:
    code = function.__code__
    if _is_library(module := function.__globals__.get("__name__", "")):
        yield from (function.__qualname__, _library_version(module))
    else:
        yield from (code, _globals_used_by(code, function.__globals__))
    yield from (function.__defaults__, function.__kwdefaults__)
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # a variable that is not bound yet
            yield cell.cell_contents


def _globals_used_by(code: CodeType, scope: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the globals that the code reads, and the members of modules that it may use."""
    instructions = list(_instructions(code))
    names = {each.argval for each in instructions if each.opcode in dis.hasname}
    found = {}
    for index, each in enumerate(instructions):
        if each.opname == "LOAD_GLOBAL" and each.argval in scope:
            found[each.argval] = scope[each.argval]
        elif each.opname == "IMPORT_NAME":
            level = instructions[index - 2].argval  # the number of dots in a relative import
            name = "." * level + each.argval
            found[f"import {name}"] = _import_user_module(name, scope.get("__package__"))
    modules = [value for value in found.values() if isinstance(value, ModuleType)]
    for module in modules:  # the list grows with the submodules that are found
        for name in sorted(names & vars(module).keys()):
            member = vars(module)[name]
            if isinstance(member, ModuleType):
                modules += [] if member in modules else [member]
            elif callable(member) or not _is_library(module.__name__):
                found[f"{module.__name__}.{name}"] = member
    return {name: value for name, value in found.items() if not isinstance(value, ModuleType)}


def _import_user_module(name: str, package: str | None) -> ModuleType | None:
    """Imports one of the user's modules, so that the hash is the same before and after its use."""
    with suppress(Exception):  # The module may exist only on the workers.
        name = importlib.util.resolve_name(name, package)
        spec = importlib.util.find_spec(top := name.partition(".")[0])
        if spec and not _is_installed(top, [spec.origin, *(spec.submodule_search_locations or ())]):
            return importlib.import_module(name)
    return None


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """Yields the instructions of the code and of the functions that are nested in it."""
    yield from (each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG")
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


def _class_parts(cls: type) -> Iterator[Any]:
    yield cls.__name__
    if _is_library(cls.__module__):
        yield _library_version(cls.__module__)
        return
    # Python and pickle add attributes such as __slotnames__, which are no part of the code.
    members = vars(cls).items()
    yield {name: member for name, member in members if callable(member) or name[:2] != "__"}
    yield cls.__bases__


def _is_library(module: str) -> bool:
    """Returns whether the module is installed, so that its file stands for all that it defines."""
    if module == "__main__":
        return False
    file = getattr(sys.modules.get(module), "__file__", None)
    return _is_installed(module.partition(".")[0], [file])


def _is_installed(package: str, paths: list[str | None]) -> bool:
    folders = {part for path in paths for part in Path(path or "").parts}
    is_known = package in sys.stdlib_module_names or package in _OWN_PACKAGES
    return is_known or not folders.isdisjoint(("site-packages", "dist-packages"))


def _library_version(module: str) -> bytes:
    """Returns what stands for the code of a library's function or class: its source file.

    orca's own code counts by name alone, so that an upgrade does not change a run's identity.
    """
    if module.partition(".")[0] in _OWN_PACKAGES:
        return b""
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    return Path(file).read_bytes() if file.endswith(".py") else module.encode()
