from contextlib import contextmanager

import pytest

from orca._cli import main
from orca._horovod_install import command
from orca._horovod_install.errors import InstallError


@pytest.fixture
def failed_build(tmp_path, capsys, monkeypatch):
    """Runs a forced build that must fail, and returns its error message."""
    # Even if a check is lost, nothing is downloaded or built.
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path))
    monkeypatch.setenv("PIP_CONFIG_FILE", "/dev/null")

    def run():
        assert main(["install-horovod", "--force", "--cache-dir", str(tmp_path / "cache")]) == 1
        return capsys.readouterr().err

    return run


def test_no_framework(failed_build, only_installed):
    only_installed()
    assert "pip install 'orca-estimator[torch]'" in failed_build()


def test_everything_that_is_missing_is_named_at_once(failed_build, only_installed, monkeypatch):
    only_installed(torch="2.16.0", psutil="7")
    monkeypatch.setenv("PATH", "/nonexistent")
    monkeypatch.delenv("CXX", raising=False)
    message = failed_build()
    assert "g++ was not found. Install g++" in message
    assert "No working cmake" in message
    assert "- make was not found" in message
    assert "missing: cffi, cloudpickle, packaging, pyyaml, setuptools, wheel." in message
    assert "pip install 'orca-estimator[horovod]'" in message


def test_an_old_compiler(failed_build, script, monkeypatch):
    compiler = script("g++", 'case $* in *c++20*) echo "unknown standard" >&2; exit 1; esac')
    monkeypatch.setenv("CXX", str(compiler))
    assert "cannot compile C++20 (unknown standard). Install g++ 10" in failed_build()


def test_an_old_cmake(failed_build, only_installed, script, monkeypatch):
    only_installed(torch="2.16.0")
    monkeypatch.setenv("PATH", str(script("cmake", "echo cmake version 3.9.1").parent))
    assert "is cmake version 3.9, and 3.13 or later is needed" in failed_build()


def test_no_index(failed_build):
    message = failed_build()
    assert "No matching distribution found for horovod==0.28.1" in message
    assert "PIP_FIND_LINKS" in message


def test_a_cache_that_cannot_be_written(failed_build, tmp_path):
    (tmp_path / "cache").touch()
    assert "Choose another folder with --cache-dir" in failed_build()


def test_jobs_must_be_positive(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["install-horovod", "--jobs", "0"])
    assert "at least 1" in capsys.readouterr().err


class FakeSteps:
    """Records which slow steps the command takes, without taking them."""

    def __init__(self, folder):
        self.folder = folder
        self.version = None
        self.broken = False

    @contextmanager
    def build_wheel(self, target, toolchain, jobs, log):
        self.taken.append("build")
        wheel = self.folder / f"{target.version}.whl"
        wheel.touch()
        yield wheel

    def install_wheel(self, wheel, log):
        self.taken.append("install")
        self.version = wheel.stem

    def run_self_test(self, framework, log):
        self.taken.append(f"test {framework}")
        if self.broken:
            raise InstallError("wrong sum")

    def installed_version(self, name):
        return self.version

    def run(self, *options):
        self.taken = []
        return main(["install-horovod", "--cache-dir", str(self.folder), *options]), self.taken


@pytest.fixture
def steps(tmp_path, monkeypatch, only_installed):
    only_installed(torch="2.16.0")
    steps = FakeSteps(tmp_path)
    for name in ["build_wheel", "install_wheel", "run_self_test", "installed_version"]:
        monkeypatch.setattr(command, name, getattr(steps, name))
    monkeypatch.setattr(command, "find_toolchain", lambda frameworks: None)
    monkeypatch.setattr(command, "check_runtime_packages", lambda: None)
    return steps


def test_no_step_is_repeated_unless_forced(steps):
    assert steps.run() == (0, ["build", "install", "test torch"])
    assert steps.run() == (0, [])
    steps.version = "0.28.1"
    assert steps.run() == (0, ["install", "test torch"])
    assert steps.run("--force") == (0, ["build", "install", "test torch"])


def test_a_failed_self_test_is_not_forgotten(steps):
    steps.run()
    steps.broken = True
    assert steps.run("--force") == (1, ["build", "install", "test torch"])
    assert steps.run() == (1, ["test torch"])
