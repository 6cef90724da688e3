"""The main program of a yarn-cluster application. It runs the user's script and copies its output.

The script's arguments come in a file, because YARN would pass them through a shell. This module is
shipped as a single file, so it imports nothing from orca.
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
    copy = _open_output(job["output"])
    read_end, write_end = os.pipe()
    script = subprocess.Popen(command, stdout=write_end, stderr=write_end)
    has_exited = False
    # Stop when the script exits, since a process that it leaves behind may keep the pipe open.
    while not has_exited:
        has_exited = script.poll() is not None
        if select.select([read_end], [], [], 0.2)[0]:
            chunk = os.read(read_end, 1 << 20)  # more than a pipe holds
            sys.stdout.buffer.write(chunk)
            sys.stdout.buffer.flush()
            with suppress(Py4JError):  # a failed copy must not fail the job
                if copy is not None:
                    copy.write(chunk)
                    copy.hflush()
    with suppress(Py4JError):
        if copy is not None:
            copy.close()
    return script.returncode if script.returncode >= 0 else 128 - script.returncode


def _open_output(name: str) -> Any:
    """Opens the file that the submitter reads the output from, or returns None if it cannot."""
    apache = launch_gateway().jvm.org.apache  # of the JVM that started this process
    try:
        path = apache.hadoop.fs.Path(name)
        settings = apache.spark.deploy.SparkHadoopUtil.get().conf()
        # Use a separate client, so that the script cannot close it.
        file_system = apache.hadoop.fs.FileSystem.newInstance(path.toUri(), settings)
        earlier = b""  # keep an earlier attempt's output, since the submitter reads by offset
        if file_system.exists(path):
            source = file_system.open(path)
            earlier = source.readAllBytes()
            source.close()
        copy = file_system.create(path)
        copy.write(earlier)
        return copy
    except Py4JError as error:
        print(
            "orca: The job's output cannot be passed on to the program that submitted it, so it "
            f"stays in this log: {error}",
            flush=True,
        )
        return None


if __name__ == "__main__":
    sys.exit(main())
