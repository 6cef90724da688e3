"""Checks torch, TensorFlow, ONNX and Horovod from their metadata, since importing them is slow."""

import os
from collections.abc import Iterator
from typing import get_args

from orca._doctor.findings import Finding, Status, not_installed
from orca._doctor.python import check_requirement, requirements_of
from orca._horovod_install.installed import Framework, horovod_problem
from orca._horovod_install.target import installed_frameworks, installed_version
from ray_context.environment.extras import DISTRIBUTION

_BUILD_HOROVOD = f"pip install '{DISTRIBUTION}[horovod]' && orca install-horovod"


def torch() -> Iterator[Finding]:
    yield from _framework("torch", {"torchmetrics": Status.WARNING})


def tensorflow() -> Iterator[Finding]:
    legacy = os.environ.get("TF_USE_LEGACY_KERAS") in ("1", "true", "True")
    companions = {"keras": Status.WARNING, "tf_keras": Status.WARNING if legacy else Status.ABSENT}
    yield from _framework("tensorflow", companions)


def onnx() -> Iterator[Finding]:
    purposes = {
        "onnxruntime": "Loading the export of a torch model",
        "onnxscript": "Exporting a torch model",
    }
    for name, purpose in purposes.items():
        version = installed_version(name)
        yield Finding(Status.OK, f"{name} {version}") if version else not_installed(purpose, name)


def horovod() -> Iterator[Finding]:
    version = installed_version("horovod")
    if version is None:
        yield Finding(Status.ABSENT, f'backend="horovod" needs Horovod. Run: {_BUILD_HOROVOD}')
        return
    present = [name for name in get_args(Framework) if name in installed_frameworks()]
    if not present:
        yield Finding(
            Status.WARNING,
            f"{version} is installed, but neither torch nor TensorFlow is. Install one of them, "
            f"then run: {_BUILD_HOROVOD}",
        )
    for name in present:
        if problem := horovod_problem(name):
            yield Finding(Status.WARNING, f"{problem}. Run: {_BUILD_HOROVOD}")
        else:
            yield Finding(Status.OK, f"{version}, built for the installed {name}")


def _framework(name: str, companions: dict[str, Status]) -> Iterator[Finding]:
    """Checks the framework `name`, which is also the name of orca's extra for it.

    `companions` maps each package that goes with it to the status that its absence gets.
    """
    install = f"pip install '{DISTRIBUTION}[{name}]'"
    version = installed_frameworks().get(name)
    if version is None:
        yield not_installed("Training with it", name)
        return
    versions = {other: number for other in companions if (number := installed_version(other))}
    yield Finding(Status.OK, ", ".join([version, *map(" ".join, versions.items())]))
    for other, status in companions.items():
        if other not in versions:
            yield Finding(status, f"{other} is not installed. Run: {install}")
    versions[name] = version
    for requirement in requirements_of(extra=name):
        if installed := versions.get(requirement.name.replace("-", "_")):
            yield from check_requirement(requirement, installed)
