"""Imports Ray, Spark or raydp in a process of its own, where a broken one can do no harm."""

import json
import os
import subprocess
import sys

from orca._doctor.findings import Finding, Status
from ray_context.environment import versions
from ray_context.errors import ContextError

_SECONDS = 60


def imported(package: str) -> Finding:
    remedy = f"Run: pip install --force-reinstall {package}"
    try:
        run = subprocess.run(
            [sys.executable, "-P", "-m", __name__, package],
            env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return Finding(
            Status.WARNING,
            f"Importing {package} took over {_SECONDS} s. See where it waits: "
            f"python -X importtime -c 'import {package}'",
        )
    if run.returncode == 0 and run.stdout:
        status, text = json.loads(run.stdout)
        return Finding(Status(status), text)
    last = run.stderr.decode(errors="replace").strip().rpartition("\n")[2]
    cause = last if run.returncode == 1 else f"Python ended with status {run.returncode}"
    return Finding(Status.ERROR, f"Importing {package} fails ({cause}). {remedy}")


def _examine(package: str) -> Finding:
    try:
        module = versions.require(package)
        home = versions.spark_home(module) if package == "pyspark" else module.__path__[0]
    except ContextError as error:
        return Finding(Status.ERROR, str(error))
    chosen = " (SPARK_HOME)" if package == "pyspark" and os.environ.get("SPARK_HOME") else ""
    return Finding(Status.OK, f"{module.__version__} at {home}{chosen}")


if __name__ == "__main__":
    with open(os.dup(1), "w") as answer:
        os.dup2(2, 1)  # what the package prints is no part of the answer
        finding = _examine(sys.argv[1])
        json.dump([finding.status.value, finding.text], answer)
