"""The driver's side of a user's own loop."""

from __future__ import annotations

import importlib.util
import inspect
import logging
import os
import secrets
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

from learn.errors import ArgumentError
from learn.own_loop.backends import BACKENDS, HOROVOD, TF2, TORCH
from learn.own_loop.contents import Contents
from learn.own_loop.session import Job
from learn.serialization import Serialized
from orca.learn import _arguments as arguments
from orca.learn._recovery.digest import digest
from orca.learn._workers import WorkerManager, WorkerSettings
from orca.train import _identity
from orca.train._checkpoint import contents_of
from orca.train._datasets import Datasets
from orca.train._record import Bar, Record, Report, Result
from orca.train._saving import CheckpointWriter
from orca.train._worker import Loop
from orca.train._workers import Team
from ray_context.errors import ContextError
from ray_context.sizing import WorkerShape

_NEEDS = {
    TORCH: ("torch", "pip install 'orca-estimator[torch]'"),
    TF2: ("tensorflow", "pip install 'orca-estimator[tensorflow]'"),
    HOROVOD: ("horovod", "orca install-horovod"),
}


def run(
    fn: Callable[..., Any],
    config: Mapping[str, Any] | None = None,
    datasets: Mapping[str, Any] | None = None,
    backend: str = TORCH,
    workers_per_node: int = 1,
    *,
    num_workers: int | None = None,
    min_workers: int | None = None,
    use_gpu: bool = False,
    replicate: Sequence[str] | None = None,
    seed: int | None = None,
    callbacks: Sequence[Callable[[Report], object]] | None = None,
    resume_from_checkpoint: Mapping[str, Any] | str | os.PathLike[str] | None = None,
    checkpoint_path: str | os.PathLike[str] | None = None,
    max_failures: int = 3,
    timeout: float = 1800,
    progress_bar: bool = True,
    log_to_driver: bool = True,
) -> Result:
    """Runs `fn(config)` on every worker, with the backend's process group ready.

    After a lost worker, all start `fn` again, and `get_checkpoint()` gives them the last that was
    reported. An exception of `fn` is never retried. docs/own-loop.md describes every argument.
    """
    settings = WorkerSettings(
        workers_per_node=workers_per_node,
        num_workers=num_workers,
        min_workers=min_workers,
        max_failures=max_failures,
        timeout=timeout,
        log_to_driver=log_to_driver,
        use_gpu=use_gpu,
    ).validated()
    _check_backend(backend)
    shows_bar = arguments.flag("progress_bar", progress_bar)
    team, data = (
        Team(WorkerManager(settings), Serialized.of(_loop(fn, config))),
        Datasets(datasets, replicate),
    )
    start = None
    if resume_from_checkpoint is not None:
        start = contents_of("resume_from_checkpoint", resume_from_checkpoint, file_is_saved=True)
    order_seed = _seed(seed, start)
    hashed_settings = _identity.of_settings(config, order_seed)
    writer = None if checkpoint_path is None else CheckpointWriter(checkpoint_path, start)
    record = Record(start, _callbacks(callbacks), writer, digest(fn))

    def attempt(shape: WorkerShape) -> list[Any]:
        bar.on_restart()
        with bar.converting("data sets") if datasets else nullcontext():
            job = Job(backend=backend, seed=order_seed, sources=data.sources(shape.workers))
        record.begin(hashed_settings, _identity.of_rows(job.sources))
        return team.run(shape, job, record.latest, partial(record.receive, bar))

    kept = "With checkpoint_path=, the last checkpoint outlives the run."
    if writer is not None:
        kept = f"Any checkpoint is at {writer.file.redacted}."
    try:
        with Bar("run", bar=shows_bar, log_level=logging.WARNING) as bar:
            returns = team.workers.run_with_retries(attempt, record.rewind, what_remains=kept)
    except BaseException as error:
        record.give_up(error)
        raise
    return record.result(returns, order_seed)


def _check_backend(backend: Any) -> None:
    package, remedy = _NEEDS[arguments.choice("backend", backend, BACKENDS)]
    if importlib.util.find_spec(package) is None:
        raise ContextError(f"backend={backend!r} needs {package}. Install it with: {remedy}")


def _loop(fn: Any, config: Any) -> Loop:
    if not isinstance(config, Mapping | None):
        raise ArgumentError(f"config must be a dict, not {type(config)}. Data goes in datasets=.")
    if not callable(fn):
        raise ArgumentError(f"fn must be a function of config, not {fn!r}. Pass it uncalled.")
    if _takes(fn, 1):
        return partial(fn, dict(config or {}))
    if not config and _takes(fn, 0):
        return fn
    raise ArgumentError(
        f"fn must take one argument, config, and it takes {inspect.signature(fn)}. Put its "
        "inputs in config=."
    )


def _takes(function: Callable[..., Any], count: int) -> bool:
    try:
        inspect.signature(function).bind(*[None] * count)
    except TypeError:
        return False
    except ValueError:  # a built-in, which does not tell
        pass
    return True


def _seed(given: Any, start: Contents | None) -> int:
    seed = arguments.seed(given)
    if seed is None and start is not None:
        seed = start.seed
    return secrets.randbits(31) if seed is None else seed


def _callbacks(given: Any) -> list[Callable[[Report], object]]:
    callbacks = list(given) if isinstance(given, list | tuple) else [] if given is None else [given]
    for callback in callbacks:
        if not (callable(callback) and _takes(callback, 1)):
            raise ArgumentError(
                f"callbacks= takes functions of one Report, which run on the driver, not "
                f"{callback!r}. A library's own callbacks go to its trainer, inside fn."
            )
    return callbacks
