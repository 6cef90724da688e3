import os
import subprocess
import sys

import pytest

from orca._horovod_install import wrappers

RECORD = r"""printf '%s\n' "$@" """
QUIET = ["-g0", "-O2", "-w"]


def output(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, check=True, **options)
    return done.stdout.splitlines()


@pytest.mark.parametrize(
    ("source", "flags"),
    [
        ("/a b/horovod/torch/mpi_ops_v2.cc", ["-std=c++20"]),
        ("/a b/horovod/common/operations.cc", ["-std=c++17"]),
        ("/a b/horovod/tensorflow/mpi_ops.cc", ["-std=c++17"]),
        ("/a b/horovod/tensorflow/xla_mpi_ops.cc", ["-std=c++17", "-UTENSORFLOW_VERSION"]),
    ],
)
def test_each_file_gets_its_flags_after_horovods_own(tmp_path, script, source, flags):
    wrapper = wrappers.write_compiler_wrapper(tmp_path, [str(script("g++", RECORD)), "-m64"])
    given = ["-std=c++14", "-I/a b/horovod/torch/", '-DNAME="$x *"', "", "-c", source]
    assert output(wrapper, *given) == ["-m64", *given, *flags, *QUIET]


def test_a_library_without_a_soname_is_linked_by_name_not_by_path(tmp_path):
    name = "_pywrap_tensorflow_internal.so"
    folder = tmp_path / "build only"
    folder.mkdir()
    wrapper = wrappers.write_compiler_wrapper(tmp_path, ["g++"])
    output("g++", "-shared", "-x", "c++", "-", "-o", folder / name, input="int f() { return 1; }")
    (tmp_path / "user.cc").write_text("int f(); int g() { return f(); }")
    output(wrapper, "-shared", "-fPIC", "user.cc", folder / name, "-o", "user.so", cwd=tmp_path)
    linked = (tmp_path / "user.so").read_bytes()
    assert name.encode() in linked
    assert b"build only" not in linked


def test_the_compilers_status_is_passed_on(tmp_path, script):
    wrapper = wrappers.write_compiler_wrapper(tmp_path, [str(script("g++", "exit 7"))])
    assert subprocess.run([wrapper, "x.cc"]).returncode == 7


def test_cmake_gets_our_python_last_when_configuring_and_nothing_when_building(tmp_path, script):
    python = script("python", "")
    wrapper = wrappers.write_cmake_wrapper(tmp_path, str(script("cmake", RECORD)), python)
    seen = output(wrapper, "/a b", "-DPYTHON_EXECUTABLE:FILEPATH=theirs")
    assert seen[0] == "/a b"
    assert [word for word in seen if "PYTHON_EXECUTABLE" in word][-1].endswith(f"={python}")
    assert any("=$ORIGIN/../../torch/lib;" in word for word in seen)
    assert output(wrapper, "--build", ".", "--", "-j2") == ["--build", ".", "--", "-j2"]


@pytest.mark.parametrize("toolkit", ["CUDA_HOME", "ROCM_HOME"])
def test_python_denies_a_gpu_toolkit_and_answers_the_rest(tmp_path, script, toolkit):
    wrapper = wrappers.write_python_wrapper(tmp_path, str(script("python", RECORD)), None)
    assert output(wrapper, "-c", f"from somewhere import {toolkit}; print(True)") == ["False"]
    assert output(wrapper, "-c", "print('a b')") == ["-c", "print('a b')"]


def test_tensorflow_is_seen_at_a_path_without_spaces(tmp_path):
    package = tmp_path / "my site" / "tensorflow"
    package.mkdir(parents=True)
    (package / "__init__.py").touch()
    (package.parent / "neighbour.py").touch()
    wrapper = wrappers.write_python_wrapper(tmp_path, sys.executable, package)
    code = "import neighbour, tensorflow; print(tensorflow.__path__[0])"
    (seen,) = output(wrapper, "-c", code, env={**os.environ, "PYTHONPATH": str(package.parent)})
    assert " " not in seen
    assert package.samefile(seen)
