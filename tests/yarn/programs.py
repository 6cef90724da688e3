"""Runs a user's program against the cluster, and sees that it leaves nothing behind."""

import json
import os
import subprocess
import sys
import uuid
from contextlib import suppress
from pathlib import Path

import psutil
import pyspark

from tests.waiting import eventually
from tests.yarn.hadoop import user

JOBS = Path(__file__).with_name("jobs")
SPARK_HOME = Path(pyspark.__file__).parent
# Each JVM starts sooner.
_JVM = "-XX:+UseSerialGC -XX:TieredStopAtLevel=1 -Xverify:none"
QUICK = {
    "spark.ui.enabled": "false",
    "spark.yarn.report.interval": "200ms",
    **{f"spark.{part}.extraJavaOptions": _JVM for part in ("driver", "executor", "yarn.am")},
}
SMALL = {"cores": 1, "memory": "600m", "driver_cores": 1, "driver_memory": "600m", "conf": QUICK}
# For tests of other things than shipping: all nodes are this machine.
INSTALLED = {
    **SMALL,
    "python_location": sys.executable,
    "conf": {**QUICK, "spark.yarn.jars": f"local:{SPARK_HOME}/jars/*"},
}


class Program:
    def __init__(self, yarn, folder, *command, **env):
        self._yarn, self._mark = yarn, f"PROGRAM_{uuid.uuid4().hex}"
        self._earlier = {application["id"] for application in yarn.applications()}
        self._log = folder / f"{self._mark}.log"
        passed = ("PATH", "HOME", "JAVA_HOME", "SPARK_LOCAL_IP", "RAY_USAGE_STATS_ENABLED")
        env = {
            **{name: os.environ[name] for name in passed if name in os.environ},
            "HADOOP_CONF_DIR": str(yarn.conf_dir),
            "LANG": "C.UTF-8",
            self._mark: "1",
            **env,
        }
        with self._log.open("wb") as log:
            self.process = subprocess.Popen(
                [json.dumps(word) if isinstance(word, dict) else word for word in command],
                env={name: value for name, value in env.items() if value is not None},
                cwd=folder,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    @property
    def output(self):
        return self._log.read_text(errors="replace")

    @property
    def applications(self):
        return [each for each in self._yarn.applications() if each["id"] not in self._earlier]

    @property
    def outcomes(self):
        return [application["finalStatus"] for application in self.applications]

    def facts(self, output=None):
        [line] = [line for line in (output or self.output).splitlines() if line.startswith("FACTS")]
        return json.loads(line.removeprefix("FACTS"))

    def until_it_prints(self, text):
        eventually(lambda: text in self.output or self.process.poll() is not None, 200)
        assert text in self.output, self.output

    def ended(self, *statuses):
        try:
            assert self.process.wait(840) in statuses, self.output
            assert eventually(lambda: not self._left(), 20), self._left()
        finally:
            self.process.kill()
        return self

    def _left(self):
        left = [each["id"] for each in self.applications if not each["finishedTime"]]
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if self._mark in process.environ():
                    left.append(process)
        folders = self._yarn.hdfs.listing(f"/user/{user()}/.orca")
        runs = [name for name in folders if name.startswith("orca-")]
        return [*left, *runs, *self._yarn.container_processes()]


def with_conf(arguments, conf):
    return {**arguments, "conf": {**arguments["conf"], **conf}}
