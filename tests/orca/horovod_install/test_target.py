import dataclasses
import subprocess
import sys

import pytest
from packaging.version import Version

from orca._horovod_install.target import Target, cpu_flags, installed_frameworks

TARGET = Target(
    frameworks={"torch": "2.16.0", "tensorflow": "2.22.0"},
    python="cpython-311-x86_64-linux-gnu",
    platform="linux-x86_64-glibc-2.36",
    cpu_flags=("-mavx",),
)


@pytest.mark.parametrize(
    "change",
    [
        {"frameworks": {"torch": "2.16.0"}},
        {"frameworks": {"torch": "2.16.0+cpu", "tensorflow": "2.22.0"}},
        {"frameworks": {"torch": "2.16.0", "tensorflow": "2.22.1"}},
        {"python": "cpython-312-x86_64-linux-gnu"},
        {"platform": "linux-x86_64-glibc-2.31"},
        {"cpu_flags": ()},
        {"horovod": "0.28.2"},
        {"recipe": 0},
    ],
    ids=str,
)
def test_whatever_changes_the_wheel_changes_the_key(change):
    assert dataclasses.replace(TARGET, **change).key != TARGET.key


def test_the_order_of_frameworks_does_not_change_the_key():
    reordered = dict(reversed(TARGET.frameworks.items()))
    assert dataclasses.replace(TARGET, frameworks=reordered).key == TARGET.key


def test_the_version_survives_pips_normalisation():
    assert str(Version(TARGET.version)) == TARGET.version


def test_cpu_flags_are_those_the_processor_has_unless_the_user_chose(tmp_path, monkeypatch):
    cpuinfo = tmp_path / "cpuinfo"
    cpuinfo.write_text("flags\t: sse2 avx fma4\n")
    monkeypatch.delenv("HOROVOD_BUILD_ARCH_FLAGS", raising=False)
    assert cpu_flags(cpuinfo) == ("-mavx",)
    monkeypatch.setenv("HOROVOD_BUILD_ARCH_FLAGS", "")
    assert cpu_flags(cpuinfo) == ()


def test_tensorflow_is_found_under_its_other_names(only_installed):
    only_installed(tensorflow_cpu="2.22.0")
    assert installed_frameworks() == {"tensorflow": "2.22.0"}


def test_no_framework_is_imported():
    code = (
        "import sys, orca._cli; from orca._horovod_install import installed, target;"
        "target.current_target(); installed.horovod_problem('torch');"
        "print(sorted({'torch', 'tensorflow', 'horovod'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"
