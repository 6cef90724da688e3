"""Follows a search from the driver: keeps the ledger, frees disk, and bounds every wait."""

from __future__ import annotations

import logging
import shutil
import signal
import threading
import time
from functools import partial
from pathlib import Path
from typing import Any

import cloudpickle
import ray
from ray import tune
from ray.tune.experiment import Trial

from orca.automl._objective import FAILURE
from orca.automl._search.results import TrialResults
from orca.automl._trials.experiment import Offer
from orca.automl._trials.trainable import snapshot_in
from ray_context.workers.group import START_SECONDS
from ray_context.workers.heartbeat import Heartbeat, address_of

# A trial's process shows life every few seconds, except while an import holds the interpreter.
LEAST_SILENCE_SECONDS = 120.0

_LOG = logging.getLogger("orca")


class Watch(tune.Callback):
    def __init__(self, offer: Offer, ledger: TrialResults, *, shares_checkpoints: bool) -> None:
        """`shares_checkpoints`: whether the scheduler starts a trial from that of another."""
        self._offer, self._ledger, self._shares_checkpoints = offer, ledger, shares_checkpoints
        self._silence = max(offer.pattern.settings.timeout, LEAST_SILENCE_SECONDS)
        self._last_busy = time.monotonic()
        self._heard: dict[str, float] = {}
        self._heartbeats: dict[str, Heartbeat] = {}  # by actor id
        self._trials: list[Trial] = []
        self._failure: Exception | None = None

    def setup(self, *_: Any, **__: Any) -> None:
        """Tune takes Ctrl-C for a request to return, and does not say that it has come."""
        tunes = signal.getsignal(signal.SIGINT)

        def note(*arguments: Any) -> None:
            self._ledger.is_interrupted = True
            tunes(*arguments)  # type: ignore[misc, operator]

        if callable(tunes) and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGINT, note)

    def on_trial_start(self, iteration: int, trials: list[Trial], trial: Trial, **_: Any) -> None:
        self._ledger.enter(trial.trial_id, trials.index(trial), trial.config)
        self._heard[trial.trial_id] = time.time()

    def on_trial_result(
        self, iteration: int, trials: list[Trial], trial: Trial, result: dict[str, Any], **_: Any
    ) -> None:
        self._heard[trial.trial_id] = time.time()
        if FAILURE not in result:
            self._ledger.note_epoch(trial.trial_id, result)
            return
        report, trace = cloudpickle.loads(self._offer.depot.get((FAILURE, trial.trial_id)))
        self._ledger.note_failure(
            trial.trial_id, report.summary, trace, report.to_error(0).__cause__
        )

    def on_checkpoint(
        self, iteration: int, trials: list[Trial], trial: Trial, checkpoint: Any, **_: Any
    ) -> None:
        load = partial(snapshot_in, checkpoint.path, self._offer.pattern)
        try:
            self._ledger.note_saved(trial.trial_id, trial.last_result, load)
        except Exception as error:  # which Tune would only log
            self._failure = error

    def on_trial_recover(self, iteration: int, trials: list[Trial], trial: Trial, **_: Any) -> None:
        self._ledger.enter(trial.trial_id, trials.index(trial), trial.config).restarts += 1
        _LOG.warning("Trial %s was lost, and goes on from its last epoch.", trial.trial_id)
        self._share_data()

    def on_trial_error(self, iteration: int, trials: list[Trial], trial: Trial, **_: Any) -> None:
        self._ledger.enter(trial.trial_id, trials.index(trial), trial.config)
        trace = Path(trial.error_file).read_text() if trial.error_file else ""
        summary = (
            f"Gave up after {trial.num_failures} failure(s), since max_failures is "
            f"{trial.max_failures}. {_last_line(trace)}"
        )
        self._ledger.note_failure(trial.trial_id, summary, f"{summary}\n\n{trace}", None)
        self._share_data()  # for the trials to come
        self._free(trial)

    def on_trial_complete(
        self, iteration: int, trials: list[Trial], trial: Trial, **_: Any
    ) -> None:
        self._ledger.enter(trial.trial_id, trials.index(trial), trial.config)
        self._ledger.note_end(trial.trial_id)
        self._free(trial)

    def on_step_end(self, iteration: int, trials: list[Trial], **_: Any) -> None:
        self._trials = trials
        if self._failure is not None:
            raise self._failure
        running = [trial for trial in trials if trial.status == Trial.RUNNING]
        if running:
            self._last_busy = time.monotonic()
        elif time.monotonic() - self._last_busy > START_SECONDS:
            raise self._offer.demand.shortage(START_SECONDS)
        for trial in running:
            self._end_if_stuck(trial)

    def free_all(self) -> None:
        self._shares_checkpoints = False
        for trial in self._trials:
            self._free(trial)

    def _share_data(self) -> None:
        """It may take minutes, in which trials wait for the driver and so show no life."""
        self._offer.share_data()
        self._last_busy, self._heard = time.monotonic(), dict.fromkeys(self._heard, time.time())

    def _end_if_stuck(self, trial: Trial) -> None:
        """Tune would wait for a stuck trial for ever, but it starts a dead one again."""
        actor = trial.temporary_state.ray_actor
        if actor is not None and (self._is_silent(trial.trial_id) or self._is_frozen(actor)):
            self._heard[trial.trial_id] = time.time()
            ray.kill(actor)

    def _is_silent(self, trial_id: str) -> bool:
        now = time.time()
        if now - self._heard.setdefault(trial_id, now) > self._silence:
            self._heard[trial_id] = max(self._heard[trial_id], self._offer.depot.get(trial_id) or 0)
        return now - self._heard[trial_id] > self._silence

    def _is_frozen(self, actor: Any) -> bool:
        if (key := actor._actor_id.hex()) not in self._heartbeats:
            self._heartbeats[key] = Heartbeat([address_of(key)])
        return self._heartbeats[key].is_frozen(0)

    def _free(self, trial: Trial) -> None:
        if not self._shares_checkpoints and trial.storage and trial.storage.trial_dir_name:
            for folder in Path(trial.storage.trial_fs_path).glob("checkpoint_*"):
                shutil.rmtree(folder, ignore_errors=True)


def _last_line(trace: str) -> str:
    return next(filter(None, map(str.strip, reversed(trace.splitlines()))), "")
