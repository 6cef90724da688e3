"""The bar and the log's lines, from scripted reports."""

import io
import logging
import re
import sys
import time
from types import SimpleNamespace

import pytest

from learn.distributed.channel import Progress
from learn.state.snapshot import Snapshot
from orca.automl import auto_estimator, hp
from orca.learn._reporting import progress
from orca.learn._reporting.estimate import ProgressEstimate
from orca.learn._reporting.progress import Display
from orca.learn._reporting.screens import Status


def step(epoch, number, sent, *, epochs=3, steps=10, loss=0.5):
    rows = 100 * number
    return Progress(
        epoch=epoch, epochs=epochs, step=number, steps=steps, rows=rows, loss=loss, sent=sent
    )


def stats(epoch, **others):
    times = {"batch_count": 10, "seconds": 0.5, "rows_per_second": 2000.0}
    return {"epoch": epoch, "train_loss": 1 / epoch, "last_train_loss": 9.0} | times | others


def train(display, epochs=2):
    history = ()
    for epoch in range(1, epochs + 1):
        display.show(step(epoch, 1, 10 * epoch - 9, epochs=epochs))
        display.show(step(epoch, 10, 10 * epoch, epochs=epochs))
        history += (stats(epoch, val_loss=0.25),)
        display.reached(Snapshot(seed=0, history=history))


LINES = [
    "epoch 1/2: 2,000 rows/s, train_loss=1, val_loss=0.25, 00:10 left",
    "epoch 2/2: 2,000 rows/s, train_loss=0.5, val_loss=0.25",
]


class Recording:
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
    recording = Recording()
    monkeypatch.setattr(progress, "screen_for", lambda bar: recording)
    return recording


def test_speed_and_time_left_are_of_the_whole_call_and_not_of_earlier_ones():
    course = ProgressEstimate("fit")
    course.note(step(6, 1, 100.0, epochs=9))
    course.note(step(6, 5, 108.0, epochs=9))  # 2 s a step, and 35 of this call's 40 to go
    facts = ("50 rows/s", "01:10 left", "step 5/10", "loss=0.5")
    assert course.status() == Status("epoch 6/9", 5 / 40, facts)
    course.note(Progress())  # only a sign of life
    assert course.status().facts == facts


def test_validation_holds_the_bar_and_counts_towards_the_time_left():
    course = ProgressEstimate("fit")
    course.note(step(1, 10, 0.0))
    course.note(step(None, 2, 5.0, steps=4))
    assert course.status() == Status("epoch 1/3", 1 / 3, ("validation step 2/4",))
    course.end_epoch(stats(1, val_loss=2.0))
    course.note(step(2, 10, 30.0, loss=0.75))
    facts = ("2,000 rows/s", "00:30 left", "step 10/10", "loss=0.75", "val_loss=2")
    assert course.status().facts == facts


def test_an_evaluation_ends_without_the_loss_of_one_rank():
    course = ProgressEstimate("evaluate")
    course.note(step(None, 1, 0.0))
    course.note(step(None, 4, 3.0))
    facts = ("100 rows/s", "00:06 left", "step 4/10", "loss=0.5")
    assert course.status() == Status("evaluate", 0.4, facts)
    assert course.status(is_over=True).facts == ("100 rows/s",)


def test_a_source_without_a_length_is_taken_to_be_as_long_as_its_last_epoch():
    course = ProgressEstimate("fit")
    course.note(step(1, 3, 0.0, steps=None))
    assert course.status() == Status("epoch 1/3", None, ("step 3", "loss=0.5"))
    course.end_epoch(stats(1))
    course.note(step(2, 5, 1.0, steps=None))
    assert course.status().fraction == 0.5


def test_epochs_are_numbered_as_the_call_does_also_if_one_sends_no_report():
    course, stages = ProgressEstimate("fit"), []
    course.note(step(1, 1, 0.0, steps=None))
    for epoch in (11, 12, 13):  # Keras's history goes on, while each call counts from 1
        course.end_epoch(stats(epoch))
        stages.append(course.summary().stage)
    assert stages == ["epoch 1/3", "epoch 2/3", "epoch 3/3"]


def test_new_workers_have_a_clock_of_their_own():
    course = ProgressEstimate("fit")
    course.note(step(1, 1, 5000.0))
    course.note(step(2, 4, 5013.0))
    course.restart()
    course.note(step(2, 1, 7.0))
    course.note(step(2, 6, 17.0))
    assert course.status().facts[:2] == ("50 rows/s", "00:28 left")
    assert course.status().fraction == pytest.approx(16 / 30)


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
def test_the_bar_stays_where_a_call_broke_off(screen, error, word):
    with pytest.raises(error), Display("fit", bar=True, log_level=logging.INFO) as display:
        display.show(step(2, 5, 0.0, epochs=2))
        screen.await_stage("epoch 2/2")
        raise error
    assert screen.frames[-1].fraction == 0.5
    assert re.fullmatch(rf"{word} after [\d.]+ s", screen.frames[-1].facts[-1])
    assert not display._drawer.is_alive()


def test_the_bar_outlives_a_question_that_the_cluster_fails(screen):
    answers = [Status("converting"), ConnectionError()]

    def status():
        if isinstance(answer := answers.pop() if len(answers) > 1 else answers[0], Exception):
            raise answer
        return answer

    with Display("fit", bar=True, log_level=logging.INFO) as display:
        display.follow(status)
        screen.await_stage("converting")
    assert len(answers) == 1


def test_a_search_counts_the_points_of_its_grids():
    inner = {"widths": [hp.grid_search([1, 2]), 8], "rate": hp.uniform(0, 1)}
    assert auto_estimator._grid_points({"a": hp.grid_search([1, 2, 3]), "b": inner}) == 6


@pytest.mark.parametrize("is_closed", [False, True])
def test_a_stderr_that_is_a_stand_in_or_closed_fails_no_call(monkeypatch, is_closed):
    written, closed = [], io.StringIO()
    closed.close()
    stand_in = SimpleNamespace(write=written.append, flush=lambda: None)
    monkeypatch.setattr(sys, "stderr", closed if is_closed else stand_in)
    with Display("fit", bar=True, log_level=logging.WARNING) as display:
        display.reached(Snapshot(seed=0, history=({"epoch": 1, "loss": 0.5},)))
    assert ("loss=0.5" in "".join(written)) != is_closed
