"""The program of a yarn-cluster application: runs the user's script, and copies out its output.

The script's arguments come in a file, because YARN would pass them through a shell. This is sent
along as a single file, so it imports nothing of orca's.
"""

import json
import os
import select
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from py4j.protocol import Py4JError
from pyspark.java_gateway import launch_gateway

FOLDER = "orca-job"
DESCRIPTION = ".job.json"


def main() -> int:
    job = json.loads(Path(FOLDER, DESCRIPTION).read_text())
    command = [
        sys.executable,
        "-u",
        os.path.abspath(Path(FOLDER, job["script"])),
        *job["arguments"],
    ]
    copy = _created(job["output"])
    reading, writing = os.pipe()
    script = subprocess.Popen(command, stdout=writing, stderr=writing)
    is_over = False
    # Until the script ends, not its output, which a process that it leaves behind may hold open.
    while not is_over:
        is_over = script.poll() is not None
        if select.select([reading], [], [], 0.2)[0]:
            chunk = os.read(reading, 1 << 20)  # more than a pipe holds
            sys.stdout.buffer.write(chunk)
            sys.stdout.buffer.flush()
            with suppress(Py4JError):  # the job matters more than the copy
                if copy is not None:
                    copy.write(chunk)
                    copy.hflush()
    with suppress(Py4JError):
        if copy is not None:
            copy.close()
    return script.returncode if script.returncode >= 0 else 128 - script.returncode


def _created(name: str) -> Any:
    apache = launch_gateway().jvm.org.apache  # of the JVM that started this process
    try:
        path = apache.hadoop.fs.Path(name)
        settings = apache.spark.deploy.SparkHadoopUtil.get().conf()
        # Its own client, which the script cannot close.
        store = apache.hadoop.fs.FileSystem.newInstance(path.toUri(), settings)
        earlier = b""  # an earlier attempt's, which the submitter has counted
        if store.exists(path):
            source = store.open(path)
            earlier = source.readAllBytes()
            source.close()
        copy = store.create(path)
        copy.write(earlier)
        return copy
    except Py4JError as error:
        print(f"orca: The job's output stays in this log: {error}", flush=True)
        return None


if __name__ == "__main__":
    sys.exit(main())
