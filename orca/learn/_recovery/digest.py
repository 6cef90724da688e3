"""Hashes the user's values and code, so that equal programs give equal hashes in any process.

A pickle cannot serve for this. It holds file names, line numbers and addresses, and it refers to an
importable function by name alone.
"""

import dis
import hashlib
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any, cast

import numpy as np

_OWN_PACKAGES = ("orca", "learn", "ray_context")


def digest(value: Any) -> str:
    """Returns a hash of the value, and of all the code and values that it refers to."""
    return _Hasher().hash(value).hex()[:16]


class _Hasher:
    def __init__(self) -> None:
        # Each entry keeps its object alive, so that no other object gets the same id.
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
        if type(value) in (list, tuple):
            yield from value
        elif isinstance(value, Mapping):
            yield from sorted(self.hash(key) + self.hash(item) for key, item in value.items())
        elif isinstance(value, set | frozenset):
            yield from sorted(map(self.hash, value))
        elif isinstance(value, CodeType):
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
            content = array.tolist() if array.dtype.hasobject else array.tobytes()
            yield from (array.dtype.str, array.shape, content)
        else:
            yield getattr(value, "__wrapped__", None)  # a decorator's object may pickle by name
            reduced = value.__reduce_ex__(4)
            yield from (list(part) if isinstance(part, Iterator) else part for part in reduced)


def _function_parts(function: FunctionType) -> Iterator[Any]:
    code = function.__code__
    if _is_library(module := function.__globals__.get("__name__", "")):
        yield from (function.__qualname__, _source(module))
    else:
        yield from (code, _referred_to(code, function.__globals__))
    yield from (function.__defaults__, function.__kwdefaults__)
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # a variable that is not bound yet
            yield cell.cell_contents


def _referred_to(code: CodeType, scope: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the globals that the code reads, and the members of modules that it may use."""
    instructions = list(_instructions(code))
    names = {each.argval for each in instructions if each.opcode in dis.hasname}
    found = {
        each.argval: source[each.argval]
        for each in instructions
        for opname, source in (("LOAD_GLOBAL", scope), ("IMPORT_NAME", sys.modules))
        if each.opname == opname and each.argval in source
    }
    modules = [value for value in found.values() if isinstance(value, ModuleType)]
    for module in modules:  # the list grows with the submodules that are found
        for name in names & vars(module).keys():
            member = vars(module)[name]
            if isinstance(member, ModuleType):
                modules += [] if member in modules else [member]
            elif callable(member) or not _is_library(module.__name__):
                found[f"{module.__name__}.{name}"] = member
    return {name: value for name, value in found.items() if not isinstance(value, ModuleType)}


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


def _class_parts(kind: type) -> Iterator[Any]:
    yield kind.__name__
    if _is_library(kind.__module__):
        yield _source(kind.__module__)
        return
    # Python and pickle add attributes such as __slotnames__, which are no part of the code.
    members = vars(kind).items()
    yield {name: member for name, member in members if callable(member) or name[:2] != "__"}
    yield kind.__bases__


def _is_library(module: str) -> bool:
    """Returns whether the module is installed, so that its file stands for all that it defines."""
    if module == "__main__":
        return False
    package, file = module.partition(".")[0], getattr(sys.modules.get(module), "__file__", None)
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(Path(file or "").parts)
    return is_installed or package in sys.stdlib_module_names or package in _OWN_PACKAGES


def _source(module: str) -> bytes:
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    return Path(file).read_bytes() if file.endswith(".py") else module.encode()
