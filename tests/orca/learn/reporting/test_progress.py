"""The progress bar and the log lines, from scripted reports."""

import io
import logging
import re
import sys
import threading
import time
from types import SimpleNamespace

import pytest

from orca.learn._reporting import progress
from orca.learn._reporting.progress import Display
from orca.learn._reporting.screens import Status
from tests.orca.learn.reporting.reports import stats, step


def train(display, epochs=2):
    for epoch in range(1, epochs + 1):
        display.on_progress(step(epoch, 1, 10 * epoch - 9, epochs=epochs))
        display.on_progress(step(epoch, 10, 10 * epoch, epochs=epochs))
        display.on_epoch_end(stats(epoch, val_loss=0.25))


LINES = [
    "epoch 1/2: 2,000 rows/s, loss=1, val_loss=0.25, 00:10 of training left",
    "epoch 2/2: 2,000 rows/s, loss=0.5, val_loss=0.25",
]


class RecordingScreen:
    def __init__(self):
        self.frames, self.is_closed = [], False

    def draw(self, status):
        self.frames.append(status)

    def close(self, status):
        self.frames.append(status)
        self.is_closed = True

    def await_stage(self, stage):
        deadline = time.monotonic() + 20
        while self.frames[-1].stage != stage:
            assert time.monotonic() < deadline, self.frames
            time.sleep(0.01)


@pytest.fixture
def screen(monkeypatch):
    recording = RecordingScreen()
    monkeypatch.setattr(progress, "screen_for", lambda bar: recording)
    return recording


@pytest.mark.parametrize(
    ("bar", "level", "lines"),
    [
        (None, logging.INFO, LINES),
        (True, logging.INFO, LINES),
        (True, logging.WARNING, LINES),
        (False, logging.INFO, LINES),
        (None, logging.WARNING, []),
        (False, logging.WARNING, []),
    ],
)
def test_a_batch_log_gets_one_plain_line_an_epoch(capsys, bar, level, lines):
    with Display("fit", bar=bar, log_level=level) as display:
        train(display)
    assert capsys.readouterr() == ("", "".join(f"{line}\n" for line in lines))


@pytest.mark.parametrize(("level", "lines"), [(logging.INFO, LINES), (logging.WARNING, [])])
def test_a_program_that_sets_the_logger_has_the_lines_only_there(capsys, caplog, level, lines):
    with caplog.at_level(level, "orca"), Display("fit", bar=None, log_level=20) as display:
        train(display)
    assert (caplog.messages, capsys.readouterr().err) == (lines, "")


def test_a_terminal_has_one_line_that_is_redrawn(monkeypatch):
    terminal = type("Terminal", (io.StringIO,), {"isatty": lambda self: True})()
    monkeypatch.setattr(sys, "stderr", terminal)
    with Display("fit", bar=True, log_level=logging.INFO) as display:
        train(display)
    assert terminal.getvalue().count("\n") == 1
    assert terminal.getvalue().split("\r")[-1].startswith(f"|{'#' * 16}| {LINES[1][:40]}")


def test_reports_draw_nothing_themselves(screen, capsys):
    began = time.monotonic()
    with Display("fit", bar=True, log_level=logging.INFO) as display:
        train(display, 300)
    assert len(screen.frames) <= 2 + (time.monotonic() - began) / 0.25
    assert (screen.frames[0].stage, screen.frames[-1].stage) == ("starting", "epoch 300/300")
    assert (screen.frames[-1].fraction, screen.is_closed) == (1, True)
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("error", "word"), [(KeyboardInterrupt, "interrupted"), (ValueError, "failed")]
)
def test_the_bar_stays_where_the_call_failed(screen, error, word):
    with pytest.raises(error), Display("fit", bar=True, log_level=logging.INFO) as display:
        display.on_progress(step(2, 5, 0.0, epochs=2))
        screen.await_stage("epoch 2/2")
        raise error
    assert screen.frames[-1].fraction == 0.5
    assert re.fullmatch(rf"{word} after [\d.]+ s", screen.frames[-1].facts[-1])
    assert "orca-bar" not in [thread.name for thread in threading.enumerate()]


def test_the_bar_keeps_drawing_after_its_status_source_raises(screen):
    answers = [Status("converting"), ConnectionError()]

    def status():
        if isinstance(answer := answers.pop() if len(answers) > 1 else answers[0], Exception):
            raise answer
        return answer

    with Display("fit", bar=True, log_level=logging.INFO) as display:
        display.follow(status)
        screen.await_stage("converting")
    assert len(answers) == 1


@pytest.mark.parametrize("is_closed", [False, True])
def test_a_replaced_or_closed_stderr_does_not_fail_the_call(monkeypatch, is_closed):
    written, closed = [], io.StringIO()
    closed.close()
    stand_in = SimpleNamespace(write=written.append, flush=lambda: None)
    monkeypatch.setattr(sys, "stderr", closed if is_closed else stand_in)
    with Display("fit", bar=True, log_level=logging.WARNING) as display:
        display.on_epoch_end({"epoch": 1, "loss": 0.5})
    assert ("loss=0.5" in "".join(written)) != is_closed
