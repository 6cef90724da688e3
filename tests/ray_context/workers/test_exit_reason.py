import subprocess
import sys

import pytest
from ray.exceptions import OutOfMemoryError

from ray_context.workers import exit_reason

WORKER = exit_reason.ProcessInfo("10.0.0.7", "node", "worker.err", memory_kills=2)
PRELUDE = (
    "import ctypes, os; from ray_context.workers import exit_reason; exit_reason.log_exit_code(); "
)


@pytest.mark.parametrize(
    ("code", "cause"),
    [("os._exit(3)", "exit code 3."), ("ctypes.string_at(0)", "SIGSEGV (exit code 139)")],
)
def test_the_cause_is_read_from_a_real_process_s_log(code, cause):
    command = [sys.executable, "-X", "faulthandler", "-c", PRELUDE + code]
    log = subprocess.run(command, capture_output=True, text=True, timeout=120).stderr
    assert cause in exit_reason.describe(WORKER, log, 2, "")


def test_lack_of_memory_is_named_whether_the_kernel_or_ray_acts_on_it():
    assert "10.0.0.7 ran out of memory" in exit_reason.describe(WORKER, "", 3, "")
    assert "memory" not in exit_reason.describe(WORKER, "", 2, "")
    assert "ran out of memory" in exit_reason.explain(WORKER, OutOfMemoryError("report"))
