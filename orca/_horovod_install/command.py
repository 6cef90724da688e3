"""Builds, installs and tests Horovod, and skips each step whose result already exists."""

import sys
from pathlib import Path

from orca._horovod_install.build import build_wheel, default_jobs
from orca._horovod_install.cache import CacheEntry, default_cache_dir
from orca._horovod_install.pip import install_wheel
from orca._horovod_install.self_test import run_self_test
from orca._horovod_install.target import Target, current_target, installed_version
from orca._horovod_install.toolchain import check_runtime_packages, find_toolchain


def install_horovod(
    *, force: bool = False, jobs: int | None = None, cache_dir: Path | None = None
) -> None:
    target = current_target()
    entry = CacheEntry(cache_dir or default_cache_dir(), target)
    if not force and _is_installed(target) and entry.self_test_marker.exists():
        check_runtime_packages()
        _say(f"{target} is already installed.")
        return
    with entry.locked(_say):
        if force or not _is_installed(target):
            wheel = None if force else entry.wheel()
            _install(wheel or _build(target, entry, jobs or default_jobs()), entry)
        for framework in target.frameworks:
            _say(f"Testing {framework} with two processes")
            run_self_test(framework, entry.new_log(f"self-test-{framework}"))
        entry.self_test_marker.touch()
    _say(f"{target} is installed and works.")


def _is_installed(target: Target) -> bool:
    return installed_version("horovod") == target.version


def _build(target: Target, entry: CacheEntry, jobs: int) -> Path:
    toolchain = find_toolchain(target.frameworks)
    log = entry.new_log("build")
    _say(f"Building {target} with --jobs {jobs}. This takes minutes; the log is {log}")
    with build_wheel(target, toolchain, jobs, log) as wheel:
        return entry.store(wheel)


def _install(wheel: Path, entry: CacheEntry) -> None:
    check_runtime_packages()
    previous = installed_version("horovod")
    replacing = f", in place of Horovod {previous}" if previous else ""
    _say(f"Installing {wheel} into {sys.prefix}{replacing}")
    entry.self_test_marker.unlink(missing_ok=True)
    install_wheel(wheel, entry.new_log("install"))


def _say(message: str) -> None:
    print(message, flush=True)
