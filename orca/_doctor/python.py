"""Checks the interpreter, and compares the installed packages with orca's requirements."""

import os
import platform
import subprocess
import sys
from collections.abc import Iterator
from importlib import metadata

from packaging.requirements import Requirement

from orca._doctor.findings import Finding, Status
from orca._horovod_install.target import installed_version
from ray_context.environment.extras import DISTRIBUTION

_PRINT_VERSION = "import sys; print('%d.%d' % sys.version_info[:2])"
_SECONDS = 30


def interpreter() -> Iterator[Finding]:
    yield Finding(Status.OK, f"{platform.python_version()} at {sys.executable}")
    if platform.system() != "Linux":
        yield Finding(Status.WARNING, f"This is {platform.system()}. Run orca on Linux.")
    if other := os.environ.get("PYSPARK_PYTHON"):
        yield _spark_python(other)


def requirements() -> Iterator[Finding]:
    version = installed_version(DISTRIBUTION)
    if version is None:
        yield Finding(
            Status.WARNING,
            "It is on the import path but not installed, so its requirements were not checked. "
            "Run `pip install .` in its folder.",
        )
        return
    yield Finding(Status.OK, version)
    for requirement in requirements_of():
        yield from check_requirement(requirement, installed_version(requirement.name))


def requirements_of(distribution: str = DISTRIBUTION, extra: str = "") -> list[Requirement]:
    """Returns the requirements of the distribution, or those that its `extra` adds."""
    try:
        declared = list(map(Requirement, metadata.requires(distribution) or ()))
    except metadata.PackageNotFoundError:
        return []
    if extra:
        return [r for r in declared if r.marker and r.marker.evaluate({"extra": extra})]
    return [r for r in declared if not r.marker or r.marker.evaluate({"extra": ""})]


def check_requirement(requirement: Requirement, version: str | None) -> Iterator[Finding]:
    """Yields a finding if the installed `version` does not meet the requirement."""
    remedy = f"Run: pip install '{requirement.name}{requirement.specifier}'"
    if version is None:
        yield Finding(Status.ERROR, f"{requirement.name} is missing. {remedy}")
    elif not requirement.specifier.contains(version, prereleases=True):
        yield Finding(Status.WARNING, f"{requirement.name} {version} is not supported. {remedy}")


def _spark_python(program: str) -> Finding:
    own_version = "{}.{}".format(*sys.version_info)
    remedy = (
        f"Spark's tasks run on it. Unset it, or point it at a Python {own_version} that has orca."
    )
    try:
        run = subprocess.run(
            [program, "-c", _PRINT_VERSION],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_SECONDS,
            check=True,
        )
    except (OSError, subprocess.SubprocessError):
        return Finding(Status.WARNING, f"PYSPARK_PYTHON={program} does not run here. {remedy}")
    spark_version = run.stdout.decode(errors="replace").strip()
    text = f"PYSPARK_PYTHON={program} is Python {spark_version}"
    if spark_version == own_version:
        return Finding(Status.OK, text)
    return Finding(Status.WARNING, f"{text}. {remedy}")
