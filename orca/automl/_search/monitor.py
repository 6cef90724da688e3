"""The Tune callback through which the driver monitors a search."""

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

from learn.metric_names import MetricNameError
from orca.automl._objective import ERROR_KEY
from orca.automl._search.results import TrialRecord, TrialResults
from orca.automl._trials import checkpoints
from orca.automl._trials.experiment import Experiment
from ray_context.tracebacks import ErrorText
from ray_context.workers.group import START_SECONDS
from ray_context.workers.heartbeat import Heartbeat, address_of

# A trial sends a heartbeat every few seconds, except while a slow import holds the GIL. So it is
# never taken for stuck in less than this time, even with a shorter `timeout`.
_MIN_TIMEOUT_SECONDS = 120.0

_LOG = logging.getLogger("orca")


class SearchMonitor(tune.Callback):
    """Records results, deletes ended trials' checkpoints, and ends waits that Tune would not.

    It kills a trial that is stuck or frozen, so that Tune restarts it, and it fails the search if
    no trial can get its resources.
    """

    def __init__(
        self, experiment: Experiment, results: TrialResults, *, keep_checkpoints: bool
    ) -> None:
        """With `keep_checkpoints`, a trial's checkpoints stay until the whole search has ended."""
        self._experiment, self._results = experiment, results
        self._keep_checkpoints = keep_checkpoints
        self._timeout = max(experiment.spec.worker_settings.timeout, _MIN_TIMEOUT_SECONDS)
        self._last_running = time.monotonic()
        self._last_seen: dict[str, float] = {}  # The last sign of life, by trial id.
        self._heartbeats: dict[str, Heartbeat] = {}  # The keys are actor ids.
        self._trials: list[Trial] = []
        self._failure: Exception | None = None

    def setup(self, *_: Any, **__: Any) -> None:
        """Wraps Tune's SIGINT handler, because `tune.run` returns normally after Ctrl-C."""
        tune_handler = signal.getsignal(signal.SIGINT)

        def handler(*arguments: Any) -> None:
            self._results.is_interrupted = True
            tune_handler(*arguments)  # type: ignore[misc, operator]

        if callable(tune_handler) and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGINT, handler)

    def on_trial_start(self, iteration: int, trials: list[Trial], trial: Trial, **_: Any) -> None:
        self._record_of(trial, trials)
        self._last_seen[trial.trial_id] = time.time()

    def on_trial_result(
        self, iteration: int, trials: list[Trial], trial: Trial, result: dict[str, Any], **_: Any
    ) -> None:
        self._last_seen[trial.trial_id] = time.time()
        if ERROR_KEY not in result:
            self._results.record_epoch(trial.trial_id, result)
            return
        report = cloudpickle.loads(self._experiment.store.get_error(trial.trial_id))
        cause = report.exception()
        if isinstance(cause, MetricNameError) and self._results.best is None:
            self._failure = cause  # The other trials would fail in the same way.
        else:
            self._results.record_failure(trial.trial_id, report.text, cause)

    def on_checkpoint(
        self, iteration: int, trials: list[Trial], trial: Trial, checkpoint: Any, **_: Any
    ) -> None:
        load = partial(checkpoints.read, checkpoint.path, self._experiment.spec)
        try:
            self._results.record_checkpoint(trial.trial_id, trial.last_result, load)
        except Exception as error:  # Tune would only log it, so on_step_end raises it.
            self._failure = error

    def on_trial_recover(self, iteration: int, trials: list[Trial], trial: Trial, **_: Any) -> None:
        self._record_of(trial, trials).restarts += 1
        _LOG.warning(
            "The process of trial %s was lost. The trial continues from its last finished epoch.",
            trial.trial_id,
        )
        self._share_data()

    def on_trial_error(self, iteration: int, trials: list[Trial], trial: Trial, **_: Any) -> None:
        self._record_of(trial, trials)
        trace = Path(trial.error_file).read_text() if trial.error_file else ""
        summary = (
            f"Gave up after {trial.num_failures} failure(s), because max_failures is "
            f"{trial.max_failures}. The last one was: {_last_line(trace)}"
        )
        self._results.record_failure(trial.trial_id, ErrorText(summary, trace, trace), None)
        self._share_data()  # Later trials need any rows that were lost with this one.
        self._delete_checkpoints(trial)

    def on_trial_complete(
        self, iteration: int, trials: list[Trial], trial: Trial, **_: Any
    ) -> None:
        self._record_of(trial, trials)
        self._results.log_completion(trial.trial_id)
        self._delete_checkpoints(trial)

    def on_step_end(self, iteration: int, trials: list[Trial], **_: Any) -> None:
        self._trials = trials
        if self._failure is not None:
            raise self._failure
        running = [trial for trial in trials if trial.status == Trial.RUNNING]
        if running:
            self._last_running = time.monotonic()
        elif time.monotonic() - self._last_running > START_SECONDS:
            raise self._experiment.resources.shortage_error(START_SECONDS)
        for trial in running:
            self._kill_if_stuck(trial)

    def delete_all_checkpoints(self) -> None:
        self._keep_checkpoints = False
        for trial in self._trials:
            self._delete_checkpoints(trial)

    def _record_of(self, trial: Trial, trials: list[Trial]) -> TrialRecord:
        return self._results.add_trial(trial.trial_id, trials.index(trial), trial.config)

    def _share_data(self) -> None:
        """Converts lost rows again, and resets the timeouts because trials had to wait for it."""
        self._experiment.share_data()
        self._last_running = time.monotonic()
        self._last_seen = dict.fromkeys(self._last_seen, time.time())

    def _kill_if_stuck(self, trial: Trial) -> None:
        """Kills a stuck trial's actor. Tune would wait for it forever, but restarts a dead one."""
        actor = trial.temporary_state.ray_actor
        if actor is not None and (self._is_silent(trial.trial_id) or self._is_frozen(actor)):
            self._last_seen[trial.trial_id] = time.time()
            ray.kill(actor)

    def _is_silent(self, trial_id: str) -> bool:
        now = time.time()
        if now - self._last_seen.setdefault(trial_id, now) > self._timeout:
            heartbeat = self._experiment.store.last_heartbeat(trial_id)
            self._last_seen[trial_id] = max(self._last_seen[trial_id], heartbeat)
        return now - self._last_seen[trial_id] > self._timeout

    def _is_frozen(self, actor: Any) -> bool:
        if (key := actor._actor_id.hex()) not in self._heartbeats:
            self._heartbeats[key] = Heartbeat([address_of(key)])
        return self._heartbeats[key].is_frozen(0)

    def _delete_checkpoints(self, trial: Trial) -> None:
        if not self._keep_checkpoints and trial.storage and trial.storage.trial_dir_name:
            for folder in Path(trial.storage.trial_fs_path).glob("checkpoint_*"):
                shutil.rmtree(folder, ignore_errors=True)


def _last_line(trace: str) -> str:
    return next(filter(None, map(str.strip, reversed(trace.splitlines()))), "")
