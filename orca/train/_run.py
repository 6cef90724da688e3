"""`run` checks its arguments, and launches the loop again after each lost worker."""

from __future__ import annotations

import inspect
import os
import secrets
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

from learn.distributed.channel import Progress
from learn.errors import ArgumentError
from learn.own_loop.backends import BACKENDS, HOROVOD, TF2, TORCH
from learn.own_loop.checkpoint import CheckpointData
from learn.own_loop.session import LoopSpec, ReportMessage
from learn.serialization import Serialized
from orca.learn import _arguments as arguments
from orca.learn._workers import WorkerSettings
from orca.train._checkpoint import checkpoint_data
from orca.train._checkpoint_writer import CheckpointWriter
from orca.train._datasets import Datasets
from orca.train._in_worker import Loop
from orca.train._launch import LoopWorkerManager, launch
from orca.train._progress import LoopDisplay
from orca.train._results import Report, Result
from orca.train._run_state import RunState
from ray_context.environment import extras
from ray_context.errors import ContextError
from ray_context.sizing import WorkerShape
from ray_context.tracebacks import short_tracebacks

_PACKAGES = {TORCH: "torch", TF2: "tensorflow"}


@short_tracebacks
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

    After a worker is lost, all workers start `fn` again, and `get_checkpoint()` gives them the last
    checkpoint that was reported. An exception that `fn` raises is never retried.

    Args:
        fn: The training loop. Each worker calls it in a new process. If there is no `config`, it
            may take no argument.
        config: The dict that `fn` gets.
        datasets: The data sets by name, such as `{"train": df}`. Each is a `Blocks`, or anything
            that `orca.data.to_blocks` takes. All columns are converted, so select only those that
            you need.
        backend: The library that connects the workers: "torch_distributed", "tf2" or "horovod".
        workers_per_node: The number of workers on each node, which share its cores evenly.
        num_workers: The number of workers on all nodes together, in place of `workers_per_node`.
        min_workers: The smallest number of workers to go on with if the cluster has no room for all
            of them, as after a lost node. By default, all are needed.
        use_gpu: Whether each worker gets a GPU.
        replicate: The names of the data sets that every worker gets whole. The others are divided
            among the workers.
        seed: Decides the order of the rows. The default is the checkpoint's seed, or else a random
            one. It does not seed your model.
        callbacks: Functions that the driver calls with a `Report` whenever a worker calls `report`.
            An exception in one of them ends the run.
        resume_from_checkpoint: A `Checkpoint`, or the path of a saved one, continues the run that
            made it. That run must have had the same rows, `config` and `seed`. A dict or the path
            of a folder starts a new run from that state.
        checkpoint_path: A file on any store, which the driver replaces with each checkpoint that is
            reported.
        max_failures: How many times the loop is started again after a lost worker.
        timeout: If no worker takes a batch, reports or prints a line for this many seconds, all of
            them count as lost.
        progress_bar: Whether to show the progress of rank 0.
        log_to_driver: Whether the driver prints what the workers print.

    Returns:
        What each worker's loop returned, with the reported metrics and the last checkpoint.

    Raises:
        WorkerError: The loop raised an exception on a worker.
        WorkerLostError: Workers were lost more than `max_failures` times.
        ResultError: The loop has returned, but its checkpoint is not saved or is not this run's.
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
    loop, data = Serialized.of(_bind_config(fn, config)), Datasets(datasets, replicate)
    checkpoint = None
    if resume_from_checkpoint is not None:
        checkpoint = checkpoint_data(
            "resume_from_checkpoint", resume_from_checkpoint, file_is_checkpoint=True
        )
    order_seed = _choose_seed(seed, checkpoint)
    writer = None if checkpoint_path is None else CheckpointWriter(checkpoint_path, checkpoint)
    state = RunState(
        checkpoint,
        fn=fn,
        config=config or {},
        seed=order_seed,
        callbacks=_callback_list(callbacks),
        writer=writer,
    )
    manager = LoopWorkerManager(settings)

    def attempt(shape: WorkerShape) -> list[Any]:
        display.on_restart()
        with display.converting("data sets") if datasets else nullcontext():
            spec = LoopSpec(backend=backend, seed=order_seed, datasets=data.feeds(shape.workers))
        state.begin_attempt(spec.datasets)
        on_message = partial(_dispatch, state, display)
        return launch(manager, shape, loop, spec, state.checkpoint, on_message)

    what_remains = "To keep the last checkpoint of a run that fails, pass checkpoint_path=."
    if writer is not None:
        what_remains = f"If the loop has reported a checkpoint, it is at {writer.file.redacted}."
    try:
        with LoopDisplay(bar=shows_bar) as display:
            returns = manager.run_with_retries(attempt, state.on_restart, what_remains=what_remains)
    except BaseException as error:
        state.fail(error)
        raise
    return state.finish(returns)


def _dispatch(state: RunState, display: LoopDisplay, rank: int, message: Any) -> None:
    """Hands a worker's message to the run's state. The display shows only rank 0's."""
    if isinstance(message, Progress) and rank == 0:
        display.on_progress(message)
    elif isinstance(message, ReportMessage):
        if rank == 0 and message.metrics:
            display.on_metrics(message.metrics)
        state.on_report(rank, message)


def _check_backend(backend: Any) -> None:
    if arguments.choice("backend", backend, BACKENDS) != HOROVOD:
        extras.require(f"backend={backend!r}", _PACKAGES[backend])
    elif not extras.is_installed("horovod"):
        raise ContextError(
            "backend='horovod' needs Horovod, which is not installed. "
            f"{extras.remedy(extra='horovod')} Then run `orca install-horovod`."
        )


def _bind_config(fn: Any, config: Any) -> Loop:
    """Returns the loop as a function of no arguments."""
    if not isinstance(config, Mapping | None):
        raise ArgumentError(f"config must be a dict, not {type(config)}. Data goes in datasets=.")
    if not callable(fn):
        raise ArgumentError(
            f"fn must be a function of config, not {fn!r}. Pass the function itself, without "
            "calling it."
        )
    if _accepts_arguments(fn, 1):
        return partial(fn, dict(config or {}))
    if not config and _accepts_arguments(fn, 0):
        return fn
    raise ArgumentError(
        f"fn must take one argument, config, and it takes {inspect.signature(fn)}. Put its "
        "inputs in config=."
    )


def _accepts_arguments(function: Callable[..., Any], count: int) -> bool:
    try:
        inspect.signature(function).bind(*[None] * count)
    except TypeError:
        return False
    except ValueError:  # A built-in function may have no signature.
        pass
    return True


def _choose_seed(given: Any, checkpoint: CheckpointData | None) -> int:
    """Returns the user's seed, or else the checkpoint's, or else a random one."""
    seed = arguments.seed(given)
    if seed is None and checkpoint is not None:
        seed = checkpoint.seed
    return secrets.randbits(31) if seed is None else seed


def _callback_list(given: Any) -> list[Callable[[Report], object]]:
    callbacks = list(given) if isinstance(given, list | tuple) else [] if given is None else [given]
    for callback in callbacks:
        if not (callable(callback) and _accepts_arguments(callback, 1)):
            raise ArgumentError(
                f"callbacks= takes functions of one Report, which run on the driver, not "
                f"{callback!r}. A library's own callbacks go to its trainer, inside fn."
            )
    return callbacks
