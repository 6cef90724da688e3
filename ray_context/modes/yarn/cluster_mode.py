"""The yarn-cluster mode under `python job.py`: submits the running script, and follows it."""

from __future__ import annotations

import codecs
import json
import shutil
import subprocess
import sys
import time
import zipfile
from collections.abc import Mapping
from contextlib import closing, suppress
from pathlib import Path

from ray_context.environment import libraries
from ray_context.errors import ContextError, ResourceError
from ray_context.modes.yarn import driver
from ray_context.modes.yarn.application import Application, Report
from ray_context.modes.yarn.hadoop import Hadoop, say, short_lived
from ray_context.modes.yarn.shipping import ARCHIVES, PYTHON
from ray_context.modes.yarn.staging import StagingFolder
from ray_context.runtime.processes import ChildProcesses
from ray_context.settings import Settings
from ray_context.spark import properties

_OUTPUT = "output"
_POLL_SECONDS = 1.0
# How long YARN's own clients, the application among them, wait for a ResourceManager by default.
_OUTAGE_SECONDS = 900.0


def script() -> Path:
    """Returns the path of the running script. Raises ContextError if the program is no script."""
    main = sys.modules["__main__"]
    path = Path(getattr(main, "__file__", ""))
    if getattr(main, "__spec__", None) is not None or path.suffix != ".py" or not path.is_file():
        raise ContextError(
            'cluster_mode="yarn-cluster" runs the whole program again inside the cluster, so it '
            "needs a script, started as `python job.py`. In a notebook or under `python -m`, use "
            'cluster_mode="yarn-client".'
        )
    return path


def submit(
    hadoop: Hadoop,
    staging: StagingFolder,
    conf: Mapping[str, str],
    env: Mapping[str, str],
    settings: Settings,
) -> None:
    """Runs spark-submit for the current script, and returns once YARN has accepted it."""
    seconds = settings.cluster.start_timeout
    with closing(ChildProcesses()) as processes:
        job = _job_archive(processes.folder, f"{staging.run_folder}/{_OUTPUT}")
        conf = {
            "spark.yarn.am.waitTime": f"{seconds:.0f}s",  # until the script starts Spark
            **conf,
            "spark.pyspark.driver.python": conf[PYTHON],
            "spark.yarn.submit.waitAppCompletion": "false",
            f"spark.yarn.appMasterEnv.{libraries.ALL_SUBMITTED}": "1",
            ARCHIVES: ",".join(filter(None, [conf[ARCHIVES], f"{job}#{driver.FOLDER}"])),
        }
        if settings.libraries:  # the script may import them before it has a context
            shipped = libraries.archive(settings.libraries, processes.folder)
            conf |= hadoop.append_to_setting("spark.submit.pyFiles", shipped)
        command = [
            Path(env["SPARK_HOME"], "bin", "spark-submit"),
            *("--properties-file", properties.write(processes.folder, conf, env["SPARK_HOME"])),
            shutil.copy(driver.__file__, processes.folder / "orca_driver.py"),
        ]
        quiet = settings.spark.quiet
        with processes.starting(short_lived(env), quiet=quiet), processes.killing_after(seconds):
            failed = subprocess.run(command, stdin=subprocess.DEVNULL).returncode
        if failed:
            cause = f"took over {seconds:g} s (start_timeout)" if processes.timed_out else "failed"
            raise ContextError(f"spark-submit {cause}.\n{processes.last_output()}")


def follow(application: Application, staging: StagingFolder, seconds: float) -> Report:
    """Prints the script's output until the application has finished, and returns its report.

    The application may wait in its queue for `seconds`. Time in which the ResourceManager restarts
    or fails over is not counted, because the application keeps running meanwhile.
    """
    output = _OutputRelay(staging)
    deadline = time.monotonic() + seconds
    is_announced = has_run = False
    while True:
        asked_at = time.monotonic()
        try:
            report = application.report()
        except ContextError:
            report = _wait_out_outage(application, output)
            deadline += time.monotonic() - asked_at
        if report is None:
            raise ContextError(
                "YARN does not know the application. A ResourceManager that restarts forgets its "
                "applications unless yarn.resourcemanager.recovery.enabled is true. Run the job "
                "again."
            )
        if not is_announced:
            say(f"Submitted {report.id}: {report.url}")
        is_announced, has_run = True, has_run or not report.is_waiting
        output.relay()
        if report.is_finished:
            return report
        if not has_run and time.monotonic() > deadline:
            raise ResourceError(f"The job did not start in {seconds:g} s. {report.explanation()}")
        time.sleep(_POLL_SECONDS)


def _wait_out_outage(application: Application, output: _OutputRelay) -> Report | None:
    """Waits for the ResourceManager to answer again, and returns its report."""
    say(f"YARN's ResourceManager does not answer. Waiting up to {_OUTAGE_SECONDS:g} s for it.")
    deadline = time.monotonic() + _OUTAGE_SECONDS
    while True:
        output.relay()
        time.sleep(_POLL_SECONDS)
        try:
            return application.report()
        except ContextError:
            if time.monotonic() > deadline:
                raise


class _OutputRelay:
    """Copies the script's output from its file in the staging folder to this console."""

    def __init__(self, staging: StagingFolder) -> None:
        self._staging, self._offset = staging, 0
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def relay(self) -> None:
        with suppress(ContextError):  # the output is also in the container's log
            while chunk := self._staging.read(_OUTPUT, self._offset):
                self._offset += len(chunk)
                print(self._decoder.decode(chunk), end="", flush=True)


def _job_archive(folder: Path, output: str) -> Path:
    path, job = folder / "orca-job.zip", script()
    description = {"script": job.name, "arguments": sys.argv[1:], "output": output}
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr(job.name, job.read_bytes())
        archive.writestr(driver.DESCRIPTION, json.dumps(description))
    return path
