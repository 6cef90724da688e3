import signal
import subprocess
import sys

import psutil
import pytest

from orca._horovod_install.errors import InstallError
from orca._horovod_install.processes import run_logged
from tests.waiting import eventually

# The command with a step that hangs, in place of the build.
HANGING_COMMAND = """
import pathlib, signal, sys
from orca import _cli
from orca._horovod_install.processes import run_logged

signal.signal(signal.SIGINT, signal.default_int_handler)
_cli.install_horovod = lambda **options: run_logged(
    "Step", ["sh", "-c", "sleep 60 & echo $!; wait"], pathlib.Path(sys.argv[1]), remedy=""
)
sys.exit(_cli.main(["install-horovod"]))
"""


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_silent_step_is_stopped_with_its_children(tmp_path):
    log = tmp_path / "log"
    command = ["sh", "-c", "sleep 60 & echo $!; wait"]
    with pytest.raises(InstallError, match="Step printed nothing for 1 s"):
        run_logged("Step", command, log, remedy="", silence_limit=1)
    assert eventually(lambda: has_ended(int(log.read_text().split()[-1])))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_leaves_no_process_behind(tmp_path, number):
    log = tmp_path / "log"
    log.touch()
    with subprocess.Popen([sys.executable, "-c", HANGING_COMMAND, log]) as command:
        assert eventually(lambda: log.read_text().count("\n") == 2)
        grandchild = int(log.read_text().split()[-1])
        assert not has_ended(grandchild)
        command.send_signal(number)
        assert command.wait(30) == 128 + number
    assert eventually(lambda: has_ended(grandchild))
