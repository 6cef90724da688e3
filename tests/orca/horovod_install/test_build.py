import dataclasses
import os
from types import SimpleNamespace

import psutil
import pytest

from orca._horovod_install.build import build_environment, compile_wheel, default_jobs
from orca._horovod_install.errors import InstallError
from orca._horovod_install.toolchain import Toolchain
from tests.orca.horovod_install.test_target import TARGET


def test_only_the_installed_framework_is_built_whatever_the_shell_says(tmp_path, monkeypatch):
    monkeypatch.setenv("HOROVOD_GPU_OPERATIONS", "NCCL")
    monkeypatch.setenv("HOROVOD_WITHOUT_PYTORCH", "1")
    target = dataclasses.replace(TARGET, frameworks={"torch": "2.16.0"})
    env = build_environment(target, Toolchain(["g++"], "cmake"), 3, tmp_path)
    assert env["HOROVOD_WITH_PYTORCH"] == env["HOROVOD_WITHOUT_TENSORFLOW"] == "1"
    assert not {"HOROVOD_GPU_OPERATIONS", "HOROVOD_WITHOUT_PYTORCH"} & set(env)
    assert env["MAKEFLAGS"] == "-j3"


@pytest.mark.parametrize(("cores", "gib", "jobs"), [(16, 7, 3), (2, 64, 2), (8, 1, 1)])
def test_jobs_fit_both_cores_and_memory(monkeypatch, cores, gib, jobs):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(cores)))
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=gib * 2**30))
    assert default_jobs() == jobs


def test_a_failing_build_shows_the_compilers_error_and_where_the_rest_is(tmp_path):
    source = tmp_path / "project"
    source.mkdir()
    (source / "setup.py").write_text(
        "print('early noise\\n' * 200 + 'ops.cc:3:1: error: no such type')\n"
        "print('late noise\\n' * 200)\n"
        "raise SystemExit(1)\n"
    )
    log = tmp_path / "build.log"
    with pytest.raises(InstallError, match="Compiling Horovod failed") as caught:
        compile_wheel(source, tmp_path, dict(os.environ), log)
    message = str(caught.value)
    assert "ops.cc:3:1: error: no such type" in message
    assert str(log) in message
    assert message.count("\n") < 30
    assert log.read_text().count("noise") >= 400
