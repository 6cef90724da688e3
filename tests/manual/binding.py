"""Checks the calls of orca in code that cannot run here."""

import ast
import inspect
import sys
from pathlib import Path

from orca import init_orca_context
from ray_context import settings

PACKAGES = ("orca", "learn", "ray_context")


def is_ours(value):
    return str(getattr(value, "__module__", "")).partition(".")[0] in PACKAGES


def bound_calls(code, names):
    """Checks each call of orca in `code` against its signature, and returns how many there are.

    The names that `code` defines are added to `names`.
    """
    count = 0
    for statement in ast.parse(code).body:
        if isinstance(statement, ast.Import | ast.ImportFrom):
            exec(ast.unparse(statement), names)
        for call in (node for node in ast.walk(statement) if isinstance(node, ast.Call)):
            if is_ours(function := _value(call.func, names)):
                _bind(function, call)
                count += 1
        match statement:
            case ast.Assign(targets=[ast.Name(id=name)], value=value):
                names[name] = _value(value, names)
    return count


def _value(node, names):
    """Returns what the expression stands for, or None. A call gives an empty instance."""
    match node:
        case ast.Name(id=name):
            return names.get(name)
        case ast.Attribute(value=owner, attr=attribute):
            owner = _value(owner, names)
            if is_ours(owner) or inspect.ismodule(owner):
                is_property = isinstance(inspect.getattr_static(owner, attribute, None), property)
                return None if is_property else getattr(owner, attribute)
        case ast.Call(func=function) if is_ours(made := _value(function, names)):
            if not inspect.isclass(made):
                returned = str(inspect.signature(made).return_annotation)
                made = getattr(sys.modules[made.__module__], returned, None)
            if inspect.isclass(made) and is_ours(made):
                return object.__new__(made)
    return None


def _bind(function, call):
    keywords = {keyword.arg: keyword.value for keyword in call.keywords if keyword.arg}
    given = inspect.signature(function).bind(*call.args, **keywords).arguments
    if function is init_orca_context:  # which takes any keyword, and ignores those it does not know
        source = Path(settings.__file__).read_text()
        if unknown := [name for name in given.get("kwargs", ()) if f'"{name}"' not in source]:
            raise TypeError(f"init_orca_context knows no {unknown}")
        literals = {name: v.value for name, v in given.items() if isinstance(v, ast.Constant)}
        mode, runtime = literals.get("cluster_mode"), literals.get("runtime")
        settings.parse_mode(mode, runtime or "spark")
