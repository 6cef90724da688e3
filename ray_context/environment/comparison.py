"""Names the differences between the driver's Python environment and those of other nodes."""

from __future__ import annotations

import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence

from ray_context.errors import ContextError
from ray_context.spark import probe

# By module, the distributions that may provide it.
PACKAGES: dict[str, Sequence[str]] = {
    "orca": ["orca-estimator"],
    "tensorflow": ["tensorflow", "tensorflow-cpu", "tensorflow-aarch64"],
    **{name: [name] for name in ("ray", "cloudpickle", "numpy", "pandas", "psutil", "pyarrow")},
    **{name: [name] for name in ("torch", "torchmetrics", "keras", "tf_keras", "horovod")},
}
_MUST_MATCH = ("Python", "ray", "orca")
_MUST_EXIST = ("cloudpickle", "numpy", "pandas", "psutil", "pyarrow")
# What one major version of these has pickled, another may not read.
_SAME_MAJOR = ("numpy", "pandas")
# Each worker updates its own copy of the model, and copies would drift apart between versions.
_SAME_ON_WORKERS = ("torch", "tensorflow", "keras", "tf_keras")
REMEDY = (
    "Give every node the driver's environment: install it there and name its Python with "
    "python_location=, or ship it with penv_archive=."
)


def check(nodes: Mapping[str, Mapping[str, str]], own: Mapping[str, str] | None = None) -> None:
    """Raises for differences that cannot work or could change a result, and warns of the rest.

    `nodes` has the versions on each node. A job that depends on one of the remaining differences
    fails with an error of its own.
    """
    own = probe.versions(PACKAGES) if own is None else own
    fatal: list[str] = []
    doubtful: list[str] = []
    for name, ours in own.items():
        others = defaultdict(list)
        for node, versions in nodes.items():
            if _differs(name, ours, versions.get(name)):
                others[versions.get(name)].append(node)
        for theirs, where in others.items():
            more = f" and {len(where) - 3} more" if len(where) > 3 else ""
            (fatal if _is_fatal(name, ours, theirs) else doubtful).append(
                f"{name} is {ours or 'present'} on the driver and {theirs or 'missing'} on "
                f"{', '.join(where[:3])}{more}"
            )
    for name in _SAME_ON_WORKERS:
        found = {_release(v[name], 2): node for node, v in nodes.items() if v.get(name)}
        if len(found) > 1:
            listed = " and ".join(f"{release} on {node}" for release, node in found.items())
            fatal.append(f"{name} is {listed}")
    if fatal:
        raise ContextError(f"The nodes differ: {'; '.join(fatal + doubtful)}. {REMEDY}")
    if doubtful:
        message = f"The nodes differ: {'; '.join(doubtful)}. A job that uses it may fail. {REMEDY}"
        warnings.warn(message, stacklevel=2)


def _is_fatal(name: str, ours: str, theirs: str | None) -> bool:
    if name in _MUST_MATCH:
        return True
    if theirs is None:
        return name in _MUST_EXIST
    return name in _SAME_MAJOR and _release(ours, 1) != _release(theirs, 1)


def _release(version: str, parts: int) -> str:
    return ".".join(version.split(".")[:parts])


def _differs(name: str, ours: str, theirs: str | None) -> bool:
    if theirs is None:
        return True
    if name == "Python":
        return _release(ours, 2) != _release(theirs, 2)
    # After the "+" comes only the kind of build. Source on a path has no version to compare.
    return bool(ours and theirs) and ours.partition("+")[0] != theirs.partition("+")[0]
