import subprocess
import sys
import threading
import time

import pytest

from ray_context import background


def test_submit_returns_the_result_or_the_exception():
    assert background.submit(lambda: 7).result(10) == 7
    with pytest.raises(SystemExit):
        background.submit(sys.exit).result(10)


def test_a_stuck_call_times_out_and_does_not_keep_the_process_alive():
    program = (
        "import time; from ray_context import background\n"
        "background.submit(lambda: time.sleep(600)).result(0.1)"
    )
    run = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=60)
    assert run.stderr.endswith(b"TimeoutError\n")


def test_a_cancellable_task_stops_when_its_block_ends():
    callers = []

    def poll():
        callers.append(background.calling_thread())
        for _ in range(1000):
            background.raise_if_cancelled()
            time.sleep(0.01)

    with background.cancellable(poll) as future:
        background.raise_if_cancelled()  # does nothing outside the task
    assert future.exception(0) is not None
    assert callers == [threading.current_thread()]
