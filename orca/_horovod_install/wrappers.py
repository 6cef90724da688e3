"""Shell scripts that wrap the tools of Horovod's build, so that its source needs no edits."""

import shlex
from collections.abc import Sequence
from pathlib import Path

# These paths are relative, so that a cached wheel never loads another environment's libraries.
_LIBRARY_PATH = ";".join(
    f"$ORIGIN/../../{folder}" for folder in ("torch/lib", "tensorflow", "tensorflow/python")
)
# Horovod ignores HOROVOD_GLOO_IFACE for the connections that carry tensors, so Gloo uses the host
# name, which often resolves to loopback. This header lets a variable give the address instead.
_ADDRESS_HEADER = """\
#include <cstdio>
#include <cstdlib>
#include <unistd.h>
static inline int orca_gethostname(char* name, size_t size) {
  const char* address = std::getenv("HOROVOD_GLOO_ADDRESS");
  return address ? (std::snprintf(name, size, "%s", address), 0) : gethostname(name, size);
}
#define gethostname orca_gethostname
"""


def write_compiler_wrapper(folder: Path, compiler: Sequence[str]) -> Path:
    """Writes a C++ compiler that corrects Horovod's flags, and returns its path.

    Our flags go last, because Horovod's CMake strips -std from CXXFLAGS and sets its own. torch's
    headers need C++20. Undefining TENSORFLOW_VERSION empties xla_mpi_ops.cc, which serves only GPUs
    and includes headers that TensorFlow no longer ships. _pywrap_tensorflow_internal.so is linked
    by name, because it has no soname and its path would otherwise be recorded.
    """
    header = folder / "address.h"
    header.write_text(_ADDRESS_HEADER)
    return _write_script(
        folder / "cxx",
        f"""\
flags=-std=c++17
for argument do
  shift
  case $argument in
    */horovod/torch/*.cc) flags=-std=c++20 ;;
    */xla_mpi_ops.cc) flags='-std=c++17 -UTENSORFLOW_VERSION' ;;
    */gloo/transport/tcp/device.cc) set -- "$@" -include {shlex.quote(str(header))} ;;
    */_pywrap_tensorflow_internal.so)
      set -- "$@" "-L${{argument%/*}}"
      argument=-l:_pywrap_tensorflow_internal.so ;;
  esac
  set -- "$@" "$argument"
done
exec {shlex.join(compiler)} "$@" $flags -g0 -O2 -w
""",
    )


def write_python_wrapper(folder: Path, python: str, tensorflow: Path | None) -> Path:
    """Writes the Python that CMake asks about the frameworks, and returns its path.

    It reports no GPU toolkit, since one would turn on a GPU build that fails to configure. It
    imports TensorFlow through a link, because CMake splits that package's path at spaces.
    """
    links = folder / "links"
    links.mkdir()
    if tensorflow:
        (links / "tensorflow").symlink_to(tensorflow)
    return _write_script(
        folder / "python",
        f"""\
case $* in
  *'import CUDA_HOME'* | *'import ROCM_HOME'*) echo False; exit ;;
esac
export PYTHONPATH={shlex.quote(str(links))}"${{PYTHONPATH:+:$PYTHONPATH}}"
exec {shlex.quote(python)} "$@"
""",
    )


def write_cmake_wrapper(folder: Path, cmake: str, python: Path) -> Path:
    """Writes a cmake that adds our settings when it configures, and returns its path."""
    settings = [
        f"-DPYTHON_EXECUTABLE:FILEPATH={python}",
        # cmake 4 otherwise refuses the bundled Gloo.
        "-DCMAKE_POLICY_VERSION_MINIMUM=3.5",
        "-DCMAKE_BUILD_WITH_INSTALL_RPATH=ON",
        f"-DCMAKE_INSTALL_RPATH={_LIBRARY_PATH}",
    ]
    return _write_script(
        folder / "cmake",
        f"""\
if [ "$1" = --build ]; then
  exec {shlex.quote(cmake)} "$@"
fi
exec {shlex.quote(cmake)} "$@" {shlex.join(settings)}
""",
    )


def _write_script(path: Path, body: str) -> Path:
    path.write_text(f"#!/bin/sh\n{body}", errors="surrogateescape")
    path.chmod(0o700)
    return path
