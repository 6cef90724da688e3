"""Raises ImportError on import if a user's module hides `learn` or `ray_context`."""

from importlib.util import find_spec
from pathlib import Path


def _check(name: str) -> None:
    # Only look it up, because the user's file may be the very script that is importing orca.
    spec = find_spec(name)
    if spec is None:
        return
    origin = Path(spec.origin or next(iter(spec.submodule_search_locations or [name])))
    if origin.resolve() != (Path(__file__).parents[1] / name / "__init__.py").resolve():
        raise ImportError(
            f"{origin} hides the package `{name}`, which is part of orca. Rename it, or move it "
            "off the import path."
        )


_check("learn")
_check("ray_context")
