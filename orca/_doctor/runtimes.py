"""Checks Java, Spark, Ray and raydp by the same rules that `init_orca_context` applies."""

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from orca._doctor import probe
from orca._doctor.findings import Finding, Status, not_installed
from orca._doctor.python import requirements_of
from orca._horovod_install.target import installed_version
from ray_context.environment import extras, versions
from ray_context.errors import ContextError

_CONNECT_VARIABLES = ("SPARK_REMOTE", "SPARK_CONNECT_MODE_ENABLED")


def java() -> Iterator[Finding]:
    try:
        program = versions.find_java()
        release = versions.java_release(program)
        if pyspark := installed_version("pyspark"):
            with suppress(ValueError):  # this Spark is too old to be in our table
                versions.check_java_release(release, pyspark, program)
    except ContextError as error:
        # A server that only loads exported models needs neither Spark nor Java.
        yield Finding(Status.ERROR if extras.is_installed("pyspark") else Status.ABSENT, str(error))
    else:
        source = "JAVA_HOME" if os.environ.get("JAVA_HOME") else "PATH"
        yield Finding(Status.OK, f"{release} at {program} ({source})")


def spark() -> Iterator[Finding]:
    if not extras.is_installed("pyspark"):
        yield not_installed("Training", "pyspark")
        return
    yield probe.check_import("pyspark")
    for name in _CONNECT_VARIABLES:
        if name in os.environ:  # its value may hold a token
            yield Finding(
                Status.ERROR, f"{name} is set, and Spark Connect is not supported. Unset it."
            )


def ray() -> Iterator[Finding]:
    if extras.is_installed("ray"):
        yield probe.check_import("ray")
    else:
        yield not_installed("Training", "ray")


def raydp() -> Iterator[Finding]:
    if installed_version("raydp") is None:
        yield not_installed('Spark on Ray (runtime="ray")', "raydp")
        return
    finding = probe.check_import("raydp")
    yield replace(finding, status=Status.WARNING) if finding.status is Status.ERROR else finding
    pyspark = installed_version("pyspark")
    for requirement in requirements_of("raydp"):
        if requirement.name == "pyspark" and pyspark and pyspark not in requirement.specifier:
            yield Finding(
                Status.WARNING,
                f"raydp does not run pyspark {pyspark}, so Spark cannot start on Ray. "
                + extras.remedy("raydp"),
            )
