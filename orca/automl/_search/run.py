"""Runs a search on Tune, quietly, and leaves its files where they were asked for."""

from __future__ import annotations

import logging
import os
import signal
import tempfile
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

from pyarrow import fs
from ray import tune
from ray.tune import schedulers, search

from learn.errors import ArgumentError
from learn.seeding import seeded_python
from orca.automl._search.monitor import Watch
from orca.automl._search.results import TrialResults
from orca.automl._trials.experiment import Offer
from orca.data import storage
from orca.data.storage import Location
from ray_context.runtime import termination

_TALKATIVE = ("ray.tune", "ray.train", "ray.air", "optuna", "hyperopt")
_NEW_OUTPUT = "RAY_AIR_NEW_OUTPUT"  # which prints a banner at any verbosity


@dataclass(frozen=True, kw_only=True)
class Search:
    space: dict[str, Any]
    samples: int
    searcher: Any
    scheduler: schedulers.TrialScheduler
    most_at_once: int | None
    seed: int | None

    def run(self, offer: Offer, ledger: TrialResults, folder: Location) -> None:
        """Tune's files go to `folder`, which is on this machine."""
        # There a trial may be told to start from any older checkpoint of another's.
        shares = isinstance(self.scheduler, schedulers.PopulationBasedTraining)
        watch = Watch(offer, ledger, shares_checkpoints=shares)
        searcher = self._limited(offer.room)
        try:
            with _contained(), nullcontext() if self.seed is None else seeded_python(self.seed):
                tune.run(
                    offer.trainable(),
                    name=folder.name,
                    storage_path=folder.parent.path,
                    storage_filesystem=fs.LocalFileSystem(),
                    metric=ledger.goal.name,
                    mode=ledger.goal.mode,
                    config=self.space,
                    num_samples=self.samples,
                    search_alg=searcher,
                    scheduler=self.scheduler,
                    checkpoint_config=tune.CheckpointConfig(
                        checkpoint_frequency=1, num_to_keep=None if shares else 1
                    ),
                    max_failures=offer.pattern.settings.max_failures,
                    raise_on_failed_trial=False,
                    reuse_actors=True,  # starting a framework takes seconds
                    trial_dirname_creator=lambda trial: trial.trial_id,
                    callbacks=[watch],
                    verbose=0,
                )
        except (ValueError, TypeError, NotImplementedError) as error:
            if ledger.records:
                raise
            raise ArgumentError(f"Tune cannot search this search_space so: {error}") from error
        finally:
            watch.free_all()
        if ledger.is_interrupted:
            raise KeyboardInterrupt

    def _limited(self, room: int) -> Any:
        searcher, most = self.searcher, self.most_at_once
        if isinstance(searcher, search.BasicVariantGenerator):
            searcher.max_concurrent = most or searcher.max_concurrent
        elif isinstance(searcher, search.Searcher):
            # In rounds, what it has heard before each suggestion does not depend on timing.
            in_rounds = self.seed is not None and type(self.scheduler) is schedulers.FIFOScheduler
            if (most or in_rounds) and not isinstance(searcher, search.ConcurrencyLimiter):
                return search.ConcurrencyLimiter(searcher, most or room, batch=in_rounds)
        return searcher


@contextmanager
def staging(target: Location | None, name: str) -> Iterator[Location]:
    """Where Tune is to write: `target` if that is on this machine, else a temporary folder."""
    if target is not None and target.is_local:
        yield target
        return
    with tempfile.TemporaryDirectory(prefix="orca-search-") as scratch:
        yield storage.resolve(scratch) / name


def copy_folder(source: Location, target: Location) -> None:
    for entry in storage.walk(source) if source != target else ():
        if not entry.is_folder:
            storage.copy(entry.location, target / entry.location.path[len(source.path) + 1 :])


@contextmanager
def _contained() -> Iterator[None]:
    """Keeps Tune off the console, and puts back the handlers of signals that it replaces."""
    with ExitStack() as stack:
        if _NEW_OUTPUT not in os.environ:
            os.environ[_NEW_OUTPUT] = "0"
            stack.callback(os.environ.pop, _NEW_OUTPUT, None)
        stack.enter_context(termination.preserving_exit_status())
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", module=r"(ray|optuna|hyperopt|bayes_opt|sklearn)\b")
        for logger in map(logging.getLogger, _TALKATIVE):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.CRITICAL)
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGUSR1):
                if (handler := signal.getsignal(number)) is not None:
                    stack.callback(signal.signal, number, handler)
        yield
