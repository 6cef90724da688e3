"""Runs a search with `tune.run`, and keeps Tune from printing or changing the process's state."""

from __future__ import annotations

import logging
import math
import os
import signal
import threading
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

from pyarrow import fs
from ray import tune
from ray.tune import progress_reporter, schedulers, search

from learn.errors import ArgumentError
from learn.seeding import seeded_python
from learn.serialization import Serialized
from orca.automl._search.monitor import SearchMonitor
from orca.automl._search.results import TrialResults
from orca.automl._trials.experiment import Experiment
from orca.data.storage import Location
from orca.learn import _arguments as arguments
from ray_context.runtime import termination

_NOISY_LOGGERS = ("ray.tune", "ray.train", "ray.air", "optuna", "hyperopt")
# Unless this variable is 0, Tune prints a banner at any verbosity.
_NEW_OUTPUT_VARIABLE = "RAY_AIR_NEW_OUTPUT"


@dataclass(frozen=True, kw_only=True)
class Search:
    """The settings that decide which trials Tune runs."""

    space: dict[str, Any]
    num_samples: int
    searcher: Any
    scheduler: schedulers.TrialScheduler
    max_concurrent_trials: int | None
    seed: int | None

    @property
    def num_trials(self) -> int:
        return self.num_samples * count_grid_points(self.space)

    @property
    def stops_trials_early(self) -> bool:
        """Whether there is a scheduler other than the default, which runs every trial in full."""
        return type(self.scheduler) is not schedulers.FIFOScheduler

    def run(self, experiment: Experiment, results: TrialResults, folder: Location) -> None:
        """Runs all trials and records them in `results`. Tune writes to the local `folder`."""
        # Population-based training may start a trial from any older checkpoint of another trial.
        keep_all = isinstance(self.scheduler, schedulers.PopulationBasedTraining)
        monitor = SearchMonitor(experiment, results, keep_checkpoints=keep_all)
        searcher = self._with_concurrency_limit(experiment.max_concurrent_trials)
        try:
            with _quiet_tune(), nullcontext() if self.seed is None else seeded_python(self.seed):
                tune.run(
                    experiment.trainable(),
                    name=folder.name,
                    storage_path=folder.parent.path,
                    storage_filesystem=fs.LocalFileSystem(),
                    metric=results.objective.name,
                    mode=results.objective.mode,
                    config=self.space,
                    num_samples=self.num_samples,
                    search_alg=searcher,
                    scheduler=self.scheduler,
                    checkpoint_config=tune.CheckpointConfig(
                        checkpoint_frequency=1, num_to_keep=None if keep_all else 1
                    ),
                    max_failures=experiment.spec.worker_settings.max_failures,
                    raise_on_failed_trial=False,
                    reuse_actors=True,  # Importing a framework takes seconds.
                    trial_dirname_creator=lambda trial: trial.trial_id,
                    callbacks=[monitor],
                    verbose=0,
                )
        except (ValueError, TypeError, NotImplementedError) as error:
            if results.records:
                raise
            raise ArgumentError(
                "Tune cannot search this search_space with this search_alg and scheduler. Change "
                f"one of them. Tune's reason is: {error}"
            ) from error
        finally:
            monitor.delete_all_checkpoints()
        if results.is_interrupted:
            raise KeyboardInterrupt

    def _with_concurrency_limit(self, cluster_limit: int) -> Any:
        searcher, limit = self.searcher, self.max_concurrent_trials
        if isinstance(searcher, search.BasicVariantGenerator):
            searcher.max_concurrent = limit or searcher.max_concurrent
        elif isinstance(searcher, search.Searcher):
            # A seeded search suggests trials in batches. The results that the searcher has seen
            # before each suggestion then do not depend on timing.
            batch = self.seed is not None and not self.stops_trials_early
            if (limit or batch) and not isinstance(searcher, search.ConcurrencyLimiter):
                return search.ConcurrencyLimiter(searcher, limit or cluster_limit, batch=batch)
        return searcher


def validate_space(search_space: Any) -> dict[str, Any]:
    """Checks the `search_space` argument, and returns it as a dict."""
    if not isinstance(search_space, Mapping | None):
        raise ArgumentError(f"search_space must be a dict, not {search_space!r}.")
    space = dict(search_space or {})
    Serialized.of(space)  # This raises an error that names any value that cannot be pickled.
    if isinstance(size := space.get("batch_size"), int | str | list):
        arguments.count("search_space['batch_size'], if not from hp,", size)
    return space


def count_grid_points(space: Any) -> int:
    """Returns the number of combinations of all `grid_search` values in a nested space."""
    if isinstance(space, Mapping):
        if list(space) == ["grid_search"]:
            return len(space["grid_search"]) or 1
        space = list(space.values())
    return math.prod(map(count_grid_points, space)) if isinstance(space, list | tuple) else 1


@contextmanager
def _quiet_tune() -> Iterator[None]:
    """Keeps Tune off the console, and afterwards restores the signal handlers that it replaces."""
    with ExitStack() as stack:
        if _NEW_OUTPUT_VARIABLE not in os.environ:
            os.environ[_NEW_OUTPUT_VARIABLE] = "0"
            stack.callback(os.environ.pop, _NEW_OUTPUT_VARIABLE, None)
        # Tune's notebook reporter clears the cell's output, even when it has nothing to show.
        stack.callback(setattr, progress_reporter, "IS_NOTEBOOK", progress_reporter.IS_NOTEBOOK)
        progress_reporter.IS_NOTEBOOK = False
        stack.enter_context(termination.preserving_exit_status())
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", module=r"(ray|optuna|hyperopt|bayes_opt|sklearn)\b")
        for logger in map(logging.getLogger, _NOISY_LOGGERS):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.CRITICAL)
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGUSR1):
                if (handler := signal.getsignal(number)) is not None:
                    stack.callback(signal.signal, number, handler)
        yield
