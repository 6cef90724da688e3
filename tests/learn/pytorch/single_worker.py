"""Runs one worker in the test's own process, and passes its snapshots through saved files."""

import copy
from dataclasses import replace
from types import SimpleNamespace

import torch

from learn.distributed.worker_info import WorkerInfo
from learn.pytorch.callbacks import Callback, CallbackList
from learn.pytorch.options import Options
from learn.pytorch.runner import TorchRunner
from learn.pytorch.saving import checkpoint
from learn.pytorch.strategy import Strategy
from learn.state.resume_point import ResumePoint
from learn.state.snapshot import Snapshot, StateHandle
from tests.learn.pytorch.workers import RecordingChannel, feed, regression
from tests.learn.resume_points import EVERY_STEP

X, Y = regression(12)
EPOCHS, BATCH = 4, 4


def build(spec, snapshot=None):
    return TorchRunner(
        spec, Strategy(WorkerInfo()), RecordingChannel(), snapshot or Snapshot(seed=0)
    )


def fit(runner, data, epochs, callbacks, resume_point=None):
    options = Options(callbacks=CallbackList(copy.deepcopy(callbacks)), epochs=epochs)
    runner.fit(feed(data, BATCH), None, options, resume_point)
    return runner


def through_checkpoint(snapshot):
    content = checkpoint.state_to_file(snapshot)
    return replace(snapshot, state=StateHandle(checkpoint.state_from_file(content, "file")))


def through_file(snapshot):
    saved = checkpoint.read(checkpoint.to_file(snapshot), "file", trusted=False)
    return checkpoint.from_state_dict(saved, "file", 0)


def assert_all_ways_end_as(expected, spec, data=(X, Y), callbacks=()):
    """Asserts that a fit gives these weights, also if it is interrupted.

    It continues from the middle of the third epoch as after a lost worker and as with
    `resume=True`, and from the start of that epoch as after `load`.
    """
    whole = fit(build(spec), data, EPOCHS, callbacks, EVERY_STEP)
    sent = {
        (x.epoch, x.position.step): x
        for x in whole.train_state.channel.sent
        if isinstance(x, Snapshot)
    }
    runners = {"undisturbed": whole}
    for way, stored in {"recovery": lambda x: x, "resume": through_checkpoint}.items():
        resume_point = ResumePoint(start=stored(sent[2, 0]), midway=stored(sent[2, 2]))
        runners[way] = fit(build(spec), data, EPOCHS, callbacks, resume_point)
    runners["load"] = fit(build(spec, through_file(sent[2, 0])), data, EPOCHS - 2, callbacks)
    weights = {way: runner.model.state_dict() for way, runner in runners.items()}
    torch.testing.assert_close(weights, dict.fromkeys(weights, expected), rtol=0, atol=0)


class ChangeAfterStep(Callback):
    """Calls `change` with the model, the loss, the optimizer and the runner after one step."""

    def __init__(self, step, change):
        self.step, self.change = step, change

    def after_train_iter(self, runner):
        if runner.global_step == self.step:
            parts = {"model": runner.model.module, "loss": runner.criterion, "runner": runner}
            self.change(SimpleNamespace(optimizer=runner.optimizer, **parts))
