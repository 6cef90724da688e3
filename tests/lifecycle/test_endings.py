"""A driver whose Ray dies, or that gets SIGTERM. The programs are in endings.py."""

import psutil
import pytest

from tests.lifecycle import endings
from tests.lifecycle.test_lifecycle import needs_raydp
from tests.waiting import eventually

pytestmark = pytest.mark.slow


def test_a_fit_that_loses_the_raylet_or_the_gcs_raises_and_goes_on_in_a_new_context(run):
    run(endings.loses_ray_during_fits)


@pytest.mark.parametrize(
    ("runtime", "victim", "seconds"),
    [
        ("spark", "raylet", 20),  # after which Ray would have declared the node dead
        ("spark", "gcs_server", 70),  # after which Ray would have given up on the GCS
        pytest.param("ray", "raylet", 1, marks=needs_raydp),
    ],
)
def test_a_driver_that_loses_ray_while_idle_lives_and_is_told(run, runtime, victim, seconds):
    output = run(endings.loses_ray_while_idle, runtime, victim, str(seconds), status=1)
    assert output.startswith("raised\nTraceback"), output
    assert output.endswith("Call init_orca_context again to start a new Ray.\n"), output


@pytest.mark.parametrize(("target", "thread"), [("group", "main"), ("process", "another")])
def test_sigterm_ends_a_fit_with_its_state_kept_and_exits_with_143(run, tmp_path, target, thread):
    output = run(endings.is_terminated_during_a_fit, target, thread, status=143)
    code, epochs, *started = map(int, output.splitlines()[-1].split())
    assert code == 143
    assert epochs >= 2
    assert list((tmp_path / "model").rglob("*.ckpt"))
    assert started
    assert eventually(lambda: not any(map(psutil.pid_exists, started)))


def test_a_handler_that_the_program_sets_before_or_after_the_start_wins(run):
    assert run(endings.keeps_its_own_handler) == ""
