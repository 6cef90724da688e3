"""Each failure on YARN ends in time, says what to do, and leaves nothing behind (see `ended`)."""

import os
import re
import signal
import sys
import time
import uuid

import psutil
import pytest

from tests.yarn import hadoop
from tests.yarn.programs import INSTALLED, JOBS, with_conf

pytestmark = pytest.mark.yarn

CLIENT = {**INSTALLED, "cluster_mode": "yarn-client"}
CLUSTER = {**INSTALLED, "cluster_mode": "yarn-cluster"}
FULL = {"spark.yarn.queue": "full"}
SMALL_JOB = (sys.executable, JOBS / "small.py")


def test_a_failed_job_is_a_failed_application_and_runs_once(run):
    program = run(*SMALL_JOB, CLUSTER, "fail").ended(1)
    assert program.outcomes == ["FAILED"]
    assert program.output.count("ValueError: the job's own fault") == 1
    assert f"yarn logs -applicationId {program.applications[0]['id']}" in program.output
    assert "_01_000001" in program.applications[0]["amContainerLogs"]  # its first attempt


def test_ctrl_c_kills_a_running_application(run):
    program = run(*SMALL_JOB, CLUSTER, "sleep")
    program.until_it_prints("FACTS")
    os.killpg(program.process.pid, signal.SIGINT)  # as a terminal does
    # Python ends by the signal, or with 1 if any code is compiled while it shuts down.
    assert program.ended(-signal.SIGINT, 1).outcomes == ["KILLED"]
    assert "KeyboardInterrupt" in program.output


def test_sigterm_kills_a_waiting_application(run):
    program = run(*SMALL_JOB, with_conf(CLUSTER, FULL))
    program.until_it_prints("Submitted application_")
    program.process.terminate()
    assert program.ended(128 + signal.SIGTERM).outcomes == ["KILLED"]


@pytest.mark.parametrize("mode", [CLIENT, CLUSTER], ids=["client", "cluster"])
def test_a_queue_without_room(run, mode):
    program = run(*SMALL_JOB, {**with_conf(mode, FULL), "start_timeout": 30}).ended(1)
    assert re.search(r"still waiting in the queue '(root\.)?full'.*start_timeout", program.output)
    assert program.outcomes == ["KILLED"]


def test_executors_that_never_come(run):
    # A node has room for one of these.
    sizes = {"num_nodes": 3, "extra_executor_memory_for_ray": "6g", "start_timeout": 45}
    program = run(*SMALL_JOB, {**CLIENT, **sizes}).ended(1)
    assert re.search(r"Only [012] of 3 executor.*num_nodes, cores or memory", program.output)
    assert len(program.applications) == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"memory": "8g"}, r"YARN's largest has 10240 .* Lower memory="),
        ({"hadoop_user_name": "homeless"}, r"(?s)Permission denied: user=homeless.*home folder"),
        ({"penv_archive": "hdfs:///absent.tar.gz"}, r"absent.tar.gz cannot be read"),
    ],
    ids=["too large", "no home", "no archive"],
)
def test_refusals_before_anything_is_submitted(run, arguments, message):
    program = run(*SMALL_JOB, {**CLIENT, **arguments}).ended(1)
    assert re.search(message, program.output), program.output
    assert not program.applications


def test_a_resourcemanager_that_is_not_there(run, yarn, tmp_path):
    [unused] = hadoop.free_addresses(1)
    settings = {**yarn.settings, "yarn.resourcemanager.address": unused}
    folder = hadoop.write_conf(tmp_path / "conf", settings)
    program = run(*SMALL_JOB, {**CLIENT, "hadoop_conf": str(folder)}).ended(1)
    port = unused.partition(":")[2]
    assert re.search(rf"(?s)ResourceManager could not be asked.*{port}.*yarn-site", program.output)


def test_jobs_keep_their_secrets_and_outlast_an_outage_of_the_resourcemanager(run, yarn, tmp_path):
    secret = uuid.uuid4().hex
    (tmp_path / "secret").write_text(secret)
    job = (sys.executable, JOBS / "patient.py")
    client, cluster = (run(*job, mode, tmp_path) for mode in (CLIENT, CLUSTER))
    for program in (client, cluster):
        program.until_it_prints("STARTED")
    commands = [" ".join(p.info["cmdline"] or ()) for p in psutil.process_iter(["cmdline"])]
    assert sum("-Dspark.authenticate=true" in command for command in commands) >= 2
    assert not [command for command in commands if secret in command]

    with yarn.outage():
        cluster.until_it_prints("ResourceManager does not answer")
        time.sleep(10)
    (tmp_path / "end").touch()
    for program in (client, cluster):
        program.process.wait(200)
    for program in (client, cluster):
        assert program.ended(0).facts() == {"sum": 45, "authenticated": True}
    assert client.outcomes == ["SUCCEEDED"] * 2


def test_a_second_attempt_finishes_the_fit_of_the_first(run, yarn):
    arguments = with_conf(CLUSTER, {"spark.yarn.maxAppAttempts": "2"})
    program = run(sys.executable, JOBS / "killed.py", arguments, "hdfs:///data/killed").ended(0)
    assert program.outcomes == ["SUCCEEDED"]
    assert "_02_000001" in program.applications[0]["amContainerLogs"]
    # Each of the six steps halves the distance to 1.
    assert program.facts() == {"in the first attempt": [True, False, False], "weight": 1 - 2**-6}
