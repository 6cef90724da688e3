"""The user's own archives, by arguments and by spark-submit."""

import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest

from tests.yarn.fetch import VENV, fetched
from tests.yarn.programs import INSTALLED, JOBS, SMALL, SPARK_HOME

pytestmark = [pytest.mark.yarn, pytest.mark.timeout(600)]

LIBRARY = JOBS / "own_library.py"


@pytest.fixture
def job(tmp_path):
    """Copies the job away from own_library, so that Python cannot find the library beside it."""
    (tmp_path / "job.py").write_bytes((JOBS / "small.py").read_bytes())
    return "job.py"


def spark_submit(mode, *options):
    conf = {**INSTALLED["conf"], "spark.pyspark.python": sys.executable}
    return [
        *(SPARK_HOME / "bin" / "spark-submit", "--master", "yarn", "--deploy-mode", mode),
        *("--num-executors", "1", "--executor-cores", "1", "--executor-memory", "600m"),
        *(word for key, value in conf.items() for word in ("--conf", f"{key}={value}")),
        *options,
    ]


def test_a_venv_is_shipped_with_its_interpreter(run, yarn, job):
    arguments = {**SMALL, "cluster_mode": "yarn", "extra_python_lib": str(LIBRARY)}
    facts = run(fetched(VENV) / "bin/python", job, arguments, "spark", "ray").ended(0).facts()
    assert facts["spark"] == facts["ray"]
    assert Path(facts["ray"]["prefix"]).is_relative_to(yarn.folder)


def test_the_users_archives_jars_and_name(run, yarn, job, tmp_path):
    folder = tmp_path / "my files"
    (folder / "env/bin").mkdir(parents=True)
    python = folder / "env/bin/python"
    python.write_text(f'#!/bin/sh\ntouch {tmp_path}/used\nexec {sys.executable} "$@"\n')
    python.chmod(0o755)
    with tarfile.open(folder / "env.tar.gz", "w:gz") as archive:
        archive.add(folder / "env/bin", "bin")
    with zipfile.ZipFile(folder / "the data.zip", "w") as archive:
        archive.writestr("note.txt", "from the archive")
    with zipfile.ZipFile(folder / "mine.jar", "w") as archive:
        archive.writestr("mine", "")
    jars = tmp_path / "spark.tar"
    subprocess.run(["tar", "-cf", jars, "-C", SPARK_HOME / "jars", "."], check=True)
    yarn.hdfs.write("/public/spark.tar", jars.read_bytes())
    jars.unlink()
    yarn.hdfs.make_folder("/user/ada", owner="ada")

    arguments = {
        **SMALL,
        "cluster_mode": "yarn-cluster",
        "hadoop_conf": str(yarn.conf_dir),
        "hadoop_user_name": "ada",
        "penv_archive": "my files/env.tar.gz",
        "additional_archive": "my files/the data.zip#data",
        "spark_yarn_archive": "hdfs:///public/spark.tar",
        "jars": "my files/mine.jar",
    }
    program = run(sys.executable, job, arguments, "files", HADOOP_CONF_DIR=None).ended(0)
    assert program.facts() == {"user": "ada", "archive": "from the archive", "jar": True}
    assert (tmp_path / "used").exists()
    assert [application["user"] for application in program.applications] == ["ada"]
    assert not yarn.hdfs.listing("/user/ada/.orca")  # nothing had to be packed


def test_spark_submit_in_client_mode(run, job):
    arguments = {"cluster_mode": "spark-submit", "extra_python_lib": str(LIBRARY)}
    program = run(*spark_submit("client"), job, arguments, "spark", "ray", SPARK_HOME=SPARK_HOME)
    assert program.ended(0).outcomes == ["SUCCEEDED"]
    assert program.facts()["spark"]["library"] == program.facts()["ray"]["library"]


def test_spark_submit_to_a_queue_without_room(run, job):
    arguments = {"cluster_mode": "spark-submit", "start_timeout": 10}
    command = spark_submit("client", "--queue", "full")
    program = run(*command, job, arguments, SPARK_HOME=SPARK_HOME).ended(1)
    assert "did not start in 10 s" in program.output
    assert "still waiting in the queue" in program.output
    assert program.outcomes == ["KILLED"]


def test_spark_submit_in_cluster_mode_with_a_job_that_fails(run, yarn, job):
    options = ["--py-files", LIBRARY, "--conf", "spark.yarn.maxAppAttempts=1"]
    options += ["--conf", "spark.driver.memoryOverhead=3g"]
    arguments = '{"cluster_mode": "spark-submit", "extra_python_lib": "only/here/own_library.py" }'
    command = (*spark_submit("cluster", *options), job, arguments, "spark", "ray", "fail")
    program = run(*command, SPARK_HOME=SPARK_HOME).ended(1)
    assert program.outcomes == ["FAILED"]
    output = yarn.output(program.applications[0])
    assert "ValueError: the job's own fault" in output
    assert program.facts(output)["ray"]["library"] == "own_library"
