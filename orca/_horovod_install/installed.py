"""Checks that the installed Horovod matches a framework, without importing either of them."""

import json
from importlib import metadata
from typing import Literal

from packaging.version import Version

from orca._horovod_install.errors import InstallError
from orca._horovod_install.target import HOROVOD_NAMES, installed_frameworks

Framework = Literal["torch", "tensorflow"]


def require_horovod(framework: Framework) -> None:
    """Raises InstallError unless Horovod was built for this version of `framework`, by anyone."""
    if problem := horovod_problem(framework):
        raise InstallError(
            f'backend="horovod" cannot be used: {problem}. '
            "Run `pip install 'orca-estimator[horovod]'`, then `orca install-horovod`."
        )


def horovod_problem(framework: Framework) -> str | None:
    """Returns why the installed Horovod cannot serve `framework`, or None if it can."""
    current = installed_frameworks().get(framework)
    if current is None:
        return f"{framework} is not installed"
    try:
        record = metadata.distribution("horovod").locate_file("horovod/metadata.json")
        built_for = json.loads(record.read_text()).get(HOROVOD_NAMES[framework])
    except metadata.PackageNotFoundError:
        return "Horovod is not installed"
    except (OSError, ValueError):
        return "Horovod was installed without its compiled libraries"
    if built_for is None:
        return f"Horovod was built without {framework}"
    # torch reports a version such as 2.16.0+cu130 where its distribution says 2.16.0.
    if Version(built_for).release != Version(current).release:
        return f"Horovod was built for {framework} {built_for}, and {current} is installed"
    return None
