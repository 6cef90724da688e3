"""Predicts outside the estimator's workers: in a Spark task, a Ray Data task or the driver."""

from __future__ import annotations

import gc
import os
import sys
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, Self

import psutil
import pyarrow as pa

from learn.data.columns import Selection
from learn.distributed.worker_info import WorkerInfo
from learn.machine import keep_freed_memory
from learn.prediction.output_shapes import find_row_shapes
from learn.prediction.outputs import Output, RowShape, row_shapes
from learn.prediction.scores import Conversion
from learn.prediction.tables import predict_tables
from learn.runner import Runner, RunnerFactory
from learn.serialization import Serialized
from learn.state.snapshot import Snapshot
from ray_context.tracebacks import short_tracebacks
from ray_context.workers import stale_modules


@dataclass(frozen=True, kw_only=True)
class ScoringSpec:
    """Everything that a process needs to build the model and predict with it."""

    package: str  # The package that runs the model, such as "torch".
    factory: RunnerFactory
    snapshot: Snapshot
    selection: Serialized[Selection]
    options: Serialized[Any]
    batch_size: int
    use_gpu: bool = False
    shapes: tuple[RowShape, ...] = ()  # The row shape of each output, once it is known.
    conversion: Conversion = field(default_factory=Conversion)  # The call's `output=`.

    def outputs(self, runner: Runner, tables: Iterator[pa.Table]) -> Iterator[Output]:
        selection, options = self.selection.open(), self.options.open()
        outputs = predict_tables(runner, tables, selection, self.batch_size, options, self.shapes)
        return map(self.conversion, outputs)

    def probe(self, row: pa.Table) -> Output:
        """Runs the model on one row in this process, so that errors are raised on the driver.

        The output is the model's own, before `conversion`. If its length depends on the input's
        length, it is a Ragged.
        """
        runner = self.factory.build_single_process(self.snapshot, predict_only=True)
        selection, options = self.selection.open(), self.options.open()
        shapes = find_row_shapes(runner, row, selection, self.batch_size, options)
        unconverted = replace(self, shapes=shapes, conversion=Conversion())
        [output] = unconverted.outputs(runner, iter([row]))
        return output

    def with_shapes_of(self, sample: Output | None) -> Self:
        """Returns a copy that gives every output the same axes as `sample`, a result of `probe`."""
        return self if sample is None else replace(self, shapes=row_shapes(sample))


def _script_folder() -> str:
    return os.path.dirname(os.path.abspath(sys.argv[0])) if sys.argv[0] else ""


@dataclass(frozen=True)
class Scorer:
    """Runs the model inside tasks. The driver creates one per predict call and sends it to them."""

    # Fetches the spec, including the weights. Each process calls it once.
    fetch: Callable[[], ScoringSpec]
    # Returns the task's threads and GPU, and the value of CUDA_VISIBLE_DEVICES for the model. A
    # value of None leaves that variable unchanged.
    worker_info: Callable[[ScoringSpec], tuple[WorkerInfo, str | None]]
    key: str = field(default_factory=lambda: uuid.uuid4().hex)
    script_folder: str = field(default_factory=_script_folder)

    @short_tracebacks
    def outputs(self, tables: Iterator[pa.Table]) -> Iterator[Output]:
        scoring, runner, gpus = _RUNNER_CACHE.get(self)
        with _visible_gpus(gpus):
            outputs = scoring.outputs(runner, tables)
        while True:
            # The variable is restored before each yield, because a task may abandon this generator.
            with _visible_gpus(gpus):
                output = next(outputs, None)
            if output is None:
                return
            yield output


@contextmanager
def _visible_gpus(addresses: str | None) -> Iterator[None]:
    """Sets CUDA_VISIBLE_DEVICES and then restores it, because later tasks reuse the process."""
    if addresses is None:
        yield
        return
    before = os.environ.get("CUDA_VISIBLE_DEVICES")
    os.environ["CUDA_VISIBLE_DEVICES"] = addresses
    try:
        yield
    finally:
        if before is None:
            os.environ.pop("CUDA_VISIBLE_DEVICES", None)
        else:
            os.environ["CUDA_VISIBLE_DEVICES"] = before


class _RunnerCache:
    """Keeps the runner of the latest predict call, so that a process builds the model only once."""

    def __init__(self) -> None:
        self._entries: dict[str, tuple[ScoringSpec, Runner, str | None]] = {}
        self._imported_since = psutil.Process().create_time()
        self._frozen_modules, self._is_runner_frozen = 0, False

    def get(self, scorer: Scorer) -> tuple[ScoringSpec, Runner, str | None]:
        if scorer.key not in self._entries:
            self._entries.clear()
            if scorer.script_folder not in sys.path:  # Ray's workers import from there too.
                sys.path.append(scorer.script_folder)
            if is_stale := stale_modules.any_modified(self._imported_since):
                self._imported_since = time.time()
                stale_modules.unload_user_modules()
            if self._is_runner_frozen or (is_stale and self._frozen_modules):
                # The previous model and the unloaded modules can be freed only when unfrozen.
                self._is_runner_frozen = False
                gc.unfreeze()
                gc.collect()
                gc.freeze()
            scoring = scorer.fetch()
            worker_info, gpus = scorer.worker_info(scoring)
            keep_freed_memory()
            with _visible_gpus(gpus):
                scoring.factory.initialize()
                runner = scoring.factory.build_single_process(
                    scoring.snapshot,
                    predict_only=True,
                    threads=worker_info.threads,
                    has_gpu=worker_info.has_gpu,
                )
            self._entries[scorer.key] = scoring, runner, gpus
        elif "SPARK_REUSE_WORKER" in os.environ and len(sys.modules) != self._frozen_modules:
            # Spark collects garbage after each task. With a framework imported, that takes far
            # longer than predicting a small partition, so what has survived once is now skipped.
            # That is repeated only after new imports, since freeing a frozen model is as slow.
            self._frozen_modules, self._is_runner_frozen = len(sys.modules), True
            gc.freeze()
        return self._entries[scorer.key]


_RUNNER_CACHE = _RunnerCache()
