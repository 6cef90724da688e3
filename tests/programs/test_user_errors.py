"""Counts all that a script prints for each mistake in its own code."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

SCRIPT = Path(__file__).with_name("user_errors.py")
USERS_LINE = 'return {"height": 1}["age"]'


@pytest.fixture(scope="module")
def printed(tmp_path_factory):
    """The lines of the script's stderr for each case, without blank lines and those of carets."""
    log = tmp_path_factory.mktemp("script") / "stderr"
    with log.open("w") as stderr:
        done = subprocess.run([sys.executable, SCRIPT], stderr=stderr, timeout=280)
    assert done.returncode == 1, log.read_text()
    _, *parts = re.split(r"^=== (.+)\n", log.read_text(), flags=re.MULTILINE)
    lines = ([line for line in part.splitlines() if line.strip(" ~^")] for part in parts[1::2])
    return dict(zip(parts[::2], lines, strict=True))


def files(lines):
    return set(re.findall(r'File "(.+?)"', "\n".join(lines)))


@pytest.mark.parametrize(
    "case",
    [
        *("forward", "creator", "loss", "metric", "callback", "transform", "data creator"),
        *("get_model", "predict", "shards", "loop", "uncaught"),
    ],
)
def test_only_the_users_exception_and_frames_are_printed(printed, case):
    lines = printed[case]
    assert any("KeyError" in line and "'age'" in line for line in lines)
    assert USERS_LINE in map(str.strip, lines)
    assert files(lines) == {str(SCRIPT)}
    # Most cases have two frames of the user's on the driver and two on the worker.
    assert len(lines) <= (12 if case == "uncaught" else 16)


def test_a_model_of_stock_layers_names_the_layer_and_the_shapes(printed):
    text = "\n".join(lines := printed["stock layers"])
    assert "mat1 and mat2 shapes cannot be multiplied" in lines[0]
    assert "called with: (2, 1) torch.float32" in text
    assert "F.linear(" in text
    assert len(lines) <= 14


def test_a_wrong_column_is_the_users_call_and_the_message(printed):
    *call, message = printed["column"]
    assert files(call) == {str(SCRIPT)}
    assert "ArgumentError" in message
    assert "'z'" in message


def test_a_spark_task_shows_none_of_orcas_frames(printed):
    lines = printed["task"]
    assert USERS_LINE in map(str.strip, lines)
    assert all("pyspark" in file or "py4j" in file for file in files(lines) - {str(SCRIPT)})


def test_a_search_logs_the_same_frames_only_once(printed):
    lines = printed["search"]
    assert files(lines) == {str(SCRIPT)}
    assert [line.strip() for line in lines].count(USERS_LINE) == 2  # in the log and in the error
