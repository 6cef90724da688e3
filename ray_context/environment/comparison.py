"""Compares the driver's Python environment with those of the other nodes."""

from __future__ import annotations

import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence

from ray_context.errors import ContextError
from ray_context.spark import probe

# Each module to compare, with the distributions that may provide it.
PACKAGES: dict[str, Sequence[str]] = {
    "orca": ["orca-estimator"],
    "tensorflow": ["tensorflow", "tensorflow-cpu", "tensorflow-aarch64"],
    **{name: [name] for name in ("ray", "cloudpickle", "numpy", "pandas", "psutil", "pyarrow")},
    **{name: [name] for name in ("torch", "torchmetrics", "keras", "tf_keras", "horovod")},
}
_MUST_MATCH = ("Python", "ray", "orca")
_MUST_EXIST = ("cloudpickle", "numpy", "pandas", "psutil", "pyarrow")
# One major version of these may be unable to read what another has pickled.
_SAME_MAJOR = ("numpy", "pandas")
# Each worker updates its own copy of the model, and copies would drift apart between versions.
_SAME_ON_WORKERS = ("torch", "tensorflow", "keras", "tf_keras")
REMEDY = (
    "Give every node the driver's environment: install it there and name its Python with "
    "python_location=, or ship it with penv_archive=."
)


def check(nodes: Mapping[str, Mapping[str, str]], driver: Mapping[str, str] | None = None) -> None:
    """Raises ContextError for differences that cannot work or may change a result.

    `nodes` has the versions on each node, and `driver` has the driver's. Other differences give
    only a warning, because a job that depends on one of them fails with an error of its own.
    """
    driver = probe.versions(PACKAGES) if driver is None else driver
    fatal: list[str] = []
    minor: list[str] = []
    for name, on_driver in driver.items():
        nodes_by_version = defaultdict(list)
        for node, versions in nodes.items():
            if _differs(name, on_driver, versions.get(name)):
                nodes_by_version[versions.get(name)].append(node)
        for on_node, names in nodes_by_version.items():
            more = f" and {len(names) - 3} more" if len(names) > 3 else ""
            (fatal if _is_fatal(name, on_driver, on_node) else minor).append(
                f"{name} is {on_driver or 'present'} on the driver and {on_node or 'missing'} on "
                f"{', '.join(names[:3])}{more}"
            )
    for name in _SAME_ON_WORKERS:
        releases = {_release(v[name], 2): node for node, v in nodes.items() if v.get(name)}
        if len(releases) > 1:
            listed = " and ".join(f"{release} on {node}" for release, node in releases.items())
            fatal.append(f"{name} is {listed}")
    if fatal:
        raise ContextError(f"The nodes differ: {'; '.join(fatal + minor)}. {REMEDY}")
    if minor:
        message = (
            f"The nodes differ: {'; '.join(minor)}. A job that uses those packages may fail. "
            f"{REMEDY}"
        )
        warnings.warn(message, stacklevel=2)


def _is_fatal(name: str, on_driver: str, on_node: str | None) -> bool:
    if name in _MUST_MATCH:
        return True
    if on_node is None:
        return name in _MUST_EXIST
    return name in _SAME_MAJOR and _release(on_driver, 1) != _release(on_node, 1)


def _release(version: str, parts: int) -> str:
    return ".".join(version.split(".")[:parts])


def _differs(name: str, on_driver: str, on_node: str | None) -> bool:
    if on_node is None:
        return True
    if name == "Python":
        return _release(on_driver, 2) != _release(on_node, 2)
    # What follows "+" only names the build. Source code that is not installed has no version.
    return bool(on_driver and on_node) and on_driver.partition("+")[0] != on_node.partition("+")[0]
