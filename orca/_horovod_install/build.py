"""Downloads Horovod's source distribution, and compiles it into a wheel."""

import os
import re
import sys
import tarfile
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from importlib.util import find_spec
from pathlib import Path

import psutil

from orca._horovod_install import wrappers
from orca._horovod_install.pip import pip_command
from orca._horovod_install.processes import run_logged
from orca._horovod_install.progress import BuildProgress
from orca._horovod_install.target import HOROVOD_NAMES, HOROVOD_VERSION, Target
from orca._horovod_install.toolchain import Toolchain

# pip runs the archive's setup.py even to download it. It checks this hash before that.
_SOURCE_SHA256 = "92a43f5a94c43907a56805bad15f19700c62ffc83b7ca483f9e104e229f67ef0"
_BYTES_PER_JOB = 2 * 2**30
# An isolated build would not see the installed frameworks.
_PIP_OPTIONS = ["--no-deps", "--no-build-isolation", "--use-pep517"]


def default_jobs() -> int:
    cores = len(os.sched_getaffinity(0))  # type: ignore[attr-defined,unused-ignore]
    return max(1, min(cores, psutil.virtual_memory().available // _BYTES_PER_JOB))


@contextmanager
def build_wheel(target: Target, toolchain: Toolchain, jobs: int, log: Path) -> Iterator[Path]:
    """Builds the wheel in a temporary folder, and yields its path until the block ends."""
    # Horovod's CMake puts its folder, unquoted, into linker flags and regular expressions.
    parent = None if re.fullmatch(r"[\w/.-]+", tempfile.gettempdir()) else "/tmp"
    with tempfile.TemporaryDirectory(prefix="orca-horovod-", dir=parent) as name:
        folder = Path(name)
        env = build_environment(target, toolchain, jobs, folder)
        source = _fetch_source(folder, env, log)
        yield compile_wheel(source, folder, {**env, "HOROVOD_LOCAL_VERSION": target.key}, log)


def build_environment(
    target: Target, toolchain: Toolchain, jobs: int, folder: Path
) -> dict[str, str]:
    # Settings left over from another Horovod build would change the wheel but not its key.
    env = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith("HOROVOD_") and name not in ("CCL_ROOT", "CXXFLAGS", "CFLAGS")
    }
    for framework, name in HOROVOD_NAMES.items():
        choice = "WITH" if framework in target.frameworks else "WITHOUT"
        env[f"HOROVOD_{choice}_{name.upper()}"] = "1"
    python = wrappers.write_python_wrapper(folder, sys.executable, _package_folder("tensorflow"))
    return env | {
        "HOROVOD_WITH_GLOO": "1",
        "HOROVOD_WITHOUT_MPI": "1",
        "HOROVOD_WITHOUT_MXNET": "1",
        "HOROVOD_WITHOUT_NVTX": "1",
        # This must not be empty, or Horovod would pick flags itself.
        "HOROVOD_BUILD_ARCH_FLAGS": " ".join(target.cpu_flags) or "-O2",
        "HOROVOD_CMAKE": str(wrappers.write_cmake_wrapper(folder, toolchain.cmake, python)),
        "CXX": str(wrappers.write_compiler_wrapper(folder, toolchain.compiler)),
        "CMAKE_GENERATOR": "Unix Makefiles",
        "MAKEFLAGS": f"-j{jobs}",
        # ccache would not see the flags that the wrapper adds.
        "CCACHE_DISABLE": "1",
        "PYTHONUNBUFFERED": "1",
        # The files that a killed pip or compiler leaves are then removed with the folder.
        "TMPDIR": str(folder),
    }


def compile_wheel(source: Path, folder: Path, env: dict[str, str], log: Path) -> Path:
    with closing(BuildProgress(sys.stderr)) as progress:
        run_logged(
            "Compiling Horovod",
            [*pip_command(), "wheel", "-v", *_PIP_OPTIONS, "-w", str(folder), str(source)],
            log,
            env=env,
            on_output=progress.feed,
            remedy=(
                "If the compiler was killed, memory ran out, so try --jobs 1. Otherwise use the "
                "versions that are known to build: torch 2.16, TensorFlow 2.22 and g++ 12."
            ),
        )
    return next(folder.glob("*.whl"))


def _fetch_source(folder: Path, env: dict[str, str], log: Path) -> Path:
    requirements = folder / "requirements.txt"
    requirements.write_text(f"horovod=={HOROVOD_VERSION} --hash=sha256:{_SOURCE_SHA256}\n")
    options = [*_PIP_OPTIONS, "--no-binary=horovod", "-r", str(requirements), "-d", str(folder)]
    run_logged(
        "Downloading Horovod's source",
        [*pip_command(), "download", *options],
        log,
        env=env,
        remedy="Check that pip can reach its index (`pip config list`), or set PIP_FIND_LINKS "
        f"to a folder that holds horovod-{HOROVOD_VERSION}.tar.gz.",
    )
    with tarfile.open(folder / f"horovod-{HOROVOD_VERSION}.tar.gz") as archive:
        # Debian 12's Python 3.11.2 has no filters. The hash vouches for the archive there.
        archive.extraction_filter = getattr(tarfile, "data_filter", None)
        archive.extractall(folder)
    return folder / f"horovod-{HOROVOD_VERSION}"


def _package_folder(name: str) -> Path | None:
    spec = find_spec(name)
    return Path(spec.origin).parent if spec and spec.origin else None
