"""yarn-cluster from `python job.py`: submits the running script, and follows it to its end."""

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
from ray_context.modes.yarn.staging import Store
from ray_context.runtime.processes import ChildProcesses
from ray_context.settings import Settings
from ray_context.spark import properties

_OUTPUT = "output"
_POLL_SECONDS = 1.0
# How long YARN's own clients, the application among them, wait for a ResourceManager by default.
_OUTAGE_SECONDS = 900.0


def script() -> Path:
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
    store: Store,
    conf: Mapping[str, str],
    env: Mapping[str, str],
    settings: Settings,
) -> None:
    seconds = settings.cluster.start_timeout
    with closing(ChildProcesses()) as launch:
        job = _job_archive(launch.folder, f"{store.run_folder}/{_OUTPUT}")
        conf = {
            "spark.yarn.am.waitTime": f"{seconds:.0f}s",  # for the script to reach its context
            **conf,
            "spark.pyspark.driver.python": conf[PYTHON],
            "spark.yarn.submit.waitAppCompletion": "false",
            f"spark.yarn.appMasterEnv.{libraries.ALL_SUBMITTED}": "1",
            ARCHIVES: ",".join(filter(None, [conf[ARCHIVES], f"{job}#{driver.FOLDER}"])),
        }
        if settings.libraries:  # now, since the script may import them before it has a context
            shipped = libraries.archive(settings.libraries, launch.folder)
            conf |= hadoop.listed("spark.submit.pyFiles", shipped)
        command = [
            Path(env["SPARK_HOME"], "bin", "spark-submit"),
            *("--properties-file", properties.write(launch.folder, conf, env["SPARK_HOME"])),
            shutil.copy(driver.__file__, launch.folder / "orca_driver.py"),
        ]
        quiet = settings.spark.quiet
        with launch.starting(short_lived(env), quiet=quiet), launch.ending_after(seconds):
            failed = subprocess.run(command, stdin=subprocess.DEVNULL).returncode
        if failed:
            cause = f"took over {seconds:g} s (start_timeout)" if launch.timed_out else "failed"
            raise ContextError(f"spark-submit {cause}.\n{launch.last_output()}")


def follow(application: Application, store: Store, seconds: float) -> Report:
    """Prints the script's output until the application is over.

    The application may wait in its queue for `seconds`. It keeps running while the ResourceManager
    restarts or fails over, so that time is not counted.
    """
    output = _Output(store)
    deadline = time.monotonic() + seconds
    is_announced = has_run = False
    while True:
        asked = time.monotonic()
        try:
            report = application.report()
        except ContextError:
            report = _after_outage(application, output)
            deadline += time.monotonic() - asked
        if report is None:
            raise ContextError(
                "YARN does not know the application. A ResourceManager that restarts forgets all "
                "unless yarn.resourcemanager.recovery.enabled is true. Run the job again."
            )
        if not is_announced:
            say(f"Submitted {report.id}: {report.url}")
        is_announced, has_run = True, has_run or not report.is_waiting
        output.relay()
        if report.is_over:
            return report
        if not has_run and time.monotonic() > deadline:
            raise ResourceError(f"The job did not start in {seconds:g} s. {report.explanation()}")
        time.sleep(_POLL_SECONDS)


def _after_outage(application: Application, output: _Output) -> Report | None:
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


class _Output:
    def __init__(self, store: Store) -> None:
        self._store, self._done = store, 0
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def relay(self) -> None:
        with suppress(ContextError):  # it is also in the container's log
            while chunk := self._store.read(_OUTPUT, self._done):
                self._done += len(chunk)
                print(self._decoder.decode(chunk), end="", flush=True)


def _job_archive(folder: Path, output: str) -> Path:
    path, job = folder / "orca-job.zip", script()
    description = {"script": job.name, "arguments": sys.argv[1:], "output": output}
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr(job.name, job.read_bytes())
        archive.writestr(driver.DESCRIPTION, json.dumps(description))
    return path
