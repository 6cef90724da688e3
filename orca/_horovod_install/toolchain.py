"""Finds the tools that the build needs, and reports all missing ones in one message."""

import os
import re
import shlex
import shutil
import subprocess
import sysconfig
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from orca._horovod_install.errors import InstallError
from orca._horovod_install.target import installed_version

_RUNTIME_PACKAGES = ("cffi", "cloudpickle", "packaging", "psutil", "pyyaml")
_BUILD_PACKAGES = ("setuptools", "wheel")
_GET_EXTRA = "Run `pip install 'orca-estimator[horovod]'`."
_GET_COMPILER = (
    "Install g++ 10 or later (`apt install build-essential`, `dnf install gcc-c++ make`), "
    "or name one in CXX."
)
# g++ 9 has a C++2a mode but not these headers.
_CXX20_PROBE = "#include <concepts>\n#include <span>\nstatic_assert(std::integral<int>);\n"


@dataclass(frozen=True)
class Toolchain:
    compiler: list[str]
    cmake: str


def check_runtime_packages() -> None:
    """Raises InstallError unless the packages that a built Horovod imports are installed."""
    _raise_if_any(list(_package_problems(_RUNTIME_PACKAGES)))


def find_toolchain(frameworks: Collection[str]) -> Toolchain:
    compiler, cmake = _compiler(), _cmake()
    problems = [
        *_compiler_problems(compiler),
        *_cmake_problems(cmake),
        *_package_problems([*_RUNTIME_PACKAGES, *_BUILD_PACKAGES]),
    ]
    if not shutil.which("make"):
        problems.append("make was not found. Run `apt install make` or `dnf install make`.")
    if not (os.environ.get("CC") or any(map(shutil.which, ["cc", "gcc", "clang"]))):
        problems.append("No C compiler was found. Install gcc, or name one in CC.")
    if "torch" in frameworks and not Path(sysconfig.get_path("include"), "Python.h").exists():
        problems.append(
            "Python.h was not found. Run `apt install python3-dev` or `dnf install python3-devel`."
        )
    _raise_if_any(problems)
    # The build runs in other folders, where a relative CXX would not be found.
    program = os.path.abspath(shutil.which(compiler[0]) or compiler[0])
    return Toolchain([program, *compiler[1:]], cmake)


def _raise_if_any(problems: Sequence[str]) -> None:
    if problems:
        raise InstallError(
            "\n- ".join(
                ["Horovod cannot be built, because this machine lacks what it needs:", *problems]
            )
        )


def _compiler() -> list[str]:
    if configured := os.environ.get("CXX", "").strip():
        # CXX is a path, which may hold spaces, or a command such as "g++ -m64".
        try:
            return [configured] if shutil.which(configured) else shlex.split(configured)
        except ValueError:
            return [configured]
    return [next(filter(shutil.which, ["g++", "c++", "clang++"]), "g++")]


def _cmake() -> str:
    """Returns the cmake of orca's extra, which is on PATH only in an activated environment."""
    try:
        packaged = str(metadata.distribution("cmake").locate_file("cmake/data/bin/cmake"))
    except metadata.PackageNotFoundError:
        packaged = "cmake"
    return shutil.which(packaged) or shutil.which("cmake") or "cmake"


def _compiler_problems(compiler: Sequence[str]) -> Iterator[str]:
    if not shutil.which(compiler[0]):
        yield f"The C++ compiler {compiler[0]} was not found. {_GET_COMPILER}"
        return
    works, output = _try_command(
        [*compiler, "-std=c++20", "-fsyntax-only", "-x", "c++", "-"], _CXX20_PROBE
    )
    if not works:
        reason = output.strip().partition("\n")[0]
        yield f"{shlex.join(compiler)} cannot compile C++20 ({reason}). {_GET_COMPILER}"


def _cmake_problems(cmake: str) -> Iterator[str]:
    match = re.search(r"cmake version (\d+)\.(\d+)", _try_command([cmake, "--version"])[1])
    if not match:
        yield f"No working cmake was found. {_GET_EXTRA}"
    elif (int(match[1]), int(match[2])) < (3, 13):
        yield f"{cmake} is {match[0]}, and 3.13 or later is needed. {_GET_EXTRA}"


def _package_problems(names: Sequence[str]) -> Iterator[str]:
    if missing := [name for name in names if not installed_version(name)]:
        yield f"Python packages are missing: {', '.join(missing)}. {_GET_EXTRA}"


def _try_command(command: Sequence[str], stdin: str = "") -> tuple[bool, str]:
    """Runs `command` with `stdin`, and returns whether it succeeded and what it printed."""
    try:
        run = subprocess.run(
            command, input=stdin, capture_output=True, text=True, errors="replace", timeout=120
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return False, str(error)
    return run.returncode == 0, run.stdout + run.stderr
