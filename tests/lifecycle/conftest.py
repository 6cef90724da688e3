import os
import shutil
import subprocess
import sys
import zipfile
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="package")
def bare_environment(tmp_path_factory):
    """An environment that is not activated: Java only in JAVA_HOME, and a wrong `python3`."""
    tools = tmp_path_factory.mktemp("bin")
    for tool in (*Path("/usr/bin").iterdir(), *Path("/bin").iterdir()):
        if not tool.name.startswith(("java", "python")):
            with suppress(FileExistsError):
                (tools / tool.name).symlink_to(tool)
    (tools / "python3").write_text("#!/bin/sh\necho 'the stray python3 ran' >&2\nexit 1\n")
    (tools / "python3").chmod(0o755)
    java_home = os.environ.get("JAVA_HOME") or Path(shutil.which("java")).resolve().parents[1]
    unset = ("PYSPARK_PYTHON", "PYSPARK_DRIVER_PYTHON", "SPARK_HOME", "VIRTUAL_ENV", "RAY_ADDRESS")
    kept = {name: value for name, value in os.environ.items() if name not in unset}
    search = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    return {**kept, "PATH": str(tools), "JAVA_HOME": str(java_home), "PYTHONPATH": search}


@pytest.fixture
def start(bare_environment, tmp_path):
    """Starts a scenario as a driver of its own, in its own process group.

    `inside` is a command to put before the driver's.
    """
    _write_libraries(tmp_path / "libraries")
    drivers = []

    def start(scenario, *arguments, inside=()):
        driver = subprocess.Popen(
            [*inside, sys.executable, "-m", scenario.__module__, scenario.__name__, *arguments],
            cwd=tmp_path,
            env=bare_environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        )
        drivers.append(driver)
        return driver

    yield start
    for driver in drivers:
        if driver.poll() is None:
            for process in (*psutil.Process(driver.pid).children(recursive=True), driver):
                with suppress(psutil.Error):
                    process.kill()
        driver.wait()
        driver.stdout.close()


@pytest.fixture
def run(start):
    """Runs a scenario to its end, and returns all that it and its children printed."""

    def run(scenario, *arguments, inside=(), status=0):
        driver = start(scenario, *arguments, inside=inside)
        output, _ = driver.communicate(timeout=280)
        assert driver.returncode == status, output
        return output

    return run


def _write_libraries(folder):
    (folder / "a_package").mkdir(parents=True)
    (folder / "a_package" / "__init__.py").write_text("NAME = 'package'")
    (folder / "a_file.py").write_text("NAME = 'file'")
    with zipfile.ZipFile(folder / "archive.zip", "w") as archive:
        archive.writestr("a_zipped.py", "NAME = 'zipped'")
