"""The driver's side of an estimator, written once for every framework."""

from __future__ import annotations

import logging
import secrets
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from importlib.util import find_spec
from types import TracebackType
from typing import TYPE_CHECKING, Any, ClassVar, Self

import pandas as pd

from learn.columns import Selection
from learn.errors import ArgumentError, CheckpointError
from learn.recipe import Recipe
from learn.runner import Blueprint, Output
from learn.shipping import Parcel
from learn.snapshot import Snapshot
from orca.data import inputs, predictions, spark_names, spark_predict, storage, transfer
from orca.data.blocks import Blocks
from orca.data.scoring import Scoring
from orca.data.selection import Columns
from orca.learn import _arguments as arguments
from orca.learn import _history, _summary
from orca.learn._crew import Crew, CrewSettings
from orca.learn._outputs import check_folder
from orca.learn._progress import Display, Listeners
from orca.learn._recovery.checkpoint_file import ResumePoint, StateFormat
from orca.learn._recovery.checkpoint_folder import CheckpointFolder
from orca.learn._recovery.retries import run_with_retries
from orca.learn._recovery.state_store import StateStore
from orca.learn._supply import Supply
from ray_context.sizing import WorkerShape

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# After an interrupt, the last checkpoint gets this long. It is then finished in the background.
_INTERRUPT_SECONDS = 0.5


class BaseEstimator:
    """A framework adds its signatures, its file format and `get_model`."""

    _states: ClassVar[StateFormat]

    def __init__(
        self,
        blueprint: Blueprint,
        *,
        config: dict[str, Any],
        workers_per_node: int,
        num_workers: int | None,
        min_workers: int | None,
        max_failures: int,
        seed: int | None,
        timeout: float,
        model_dir: Any,
        log_to_driver: bool,
        log_level: int,
        use_gpu: bool,
        recipe: Recipe,
    ) -> None:
        settings = CrewSettings(
            workers_per_node=workers_per_node,
            num_workers=num_workers,
            min_workers=min_workers,
            max_failures=max_failures,
            timeout=timeout,
            log_to_driver=log_to_driver,
            use_gpu=use_gpu,
        ).checked()
        self._given_seed = arguments.seed(seed)
        first = Snapshot(
            seed=secrets.randbits(31) if self._given_seed is None else self._given_seed
        )
        self._crew = Crew(blueprint, first, settings)
        self._shape = self._crew.shape()  # refuses at once what can never fit
        self._config, self._recipe = config, recipe
        self._model_dir = None if model_dir is None else storage.resolve(model_dir)
        self._checkpoints = (
            CheckpointFolder(self._model_dir, self._states) if self._model_dir else None
        )
        self._log_level = arguments.count("log_level", log_level, least=0)
        self._last_output: Output | None = None
        self._prober = spark_predict.Prober()

    @property
    def num_workers(self) -> int:
        """How many workers a call would ask for now, on all nodes together."""
        return self._crew.shape().workers

    @property
    def seed(self) -> int:
        """Decides the first weights and the order of the rows. Drawn once if it was not given."""
        return self._crew.snapshot.seed

    @property
    def remote_workers(self) -> list[Any]:
        """The runners, as handles for `.method.remote()`. They last until the workers are freed."""
        return self._crew.remote_workers()

    @property
    def history(self) -> pd.DataFrame:
        """A new frame with a row for each epoch of every `fit` so far, indexed by epoch from 1.

        The columns are the numbers among the epochs' statistics, with losses and metrics first.
        """
        return _history.frame(self._crew.snapshot.history)

    def plot_history(self, metrics: str | Sequence[str] | None = None) -> Figure:
        """Draws `history`, with a panel for each score. It needs the extra `notebook`.

        Args:
            metrics: The panels to draw, such as "loss" or "rows_per_second". Each has the curves
                of both training and validation. By default, every loss and metric.
        """
        panels = _history.panels(table := self.history, metrics)
        if find_spec("matplotlib") is None:
            raise ArgumentError(
                "plot_history needs matplotlib. Run: pip install 'orca-estimator[notebook]'"
            )
        from orca.learn._curves import draw  # only now, since matplotlib is optional

        return draw(table, panels)

    def as_trainable(self, data: Any, **arguments: Any) -> Any:
        """For a `ray.tune.Tuner`, with `fit`'s arguments. docs/tuning.md describes it."""
        from orca.automl._trainable import as_trainable  # only now, since Tune is optional

        return as_trainable(self, data, **arguments)

    def shutdown(self, force: bool = False) -> None:
        """Ends the workers and frees their cores. The model stays, and a later call starts anew."""
        self._crew.dismiss()

    def __repr__(self) -> str:
        return str(_summary.card_of(self, in_full=False))

    def _repr_html_(self) -> str:
        return _summary.card_of(self, in_full=True).html()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> None:
        self.shutdown()

    def _fit(
        self,
        data: Any,
        validation_data: Any,
        columns: Columns,
        *,
        batch_size: int,
        shuffle: bool | None,
        options: Any,
        bar: bool | None,
        resume: bool,
        steps_per_epoch: int | None = None,
        listen: Callable[[], AbstractContextManager[Listeners]] = lambda: nullcontext({}),
    ) -> list[Sequence[Any]]:
        """For each epoch of the call, each worker's statistics.

        `listen` starts the halves of callbacks that run here, once the arguments have passed.
        """
        if arguments.flag("resume", resume) and self._model_dir is None:
            raise ArgumentError("resume=True needs checkpoints. Give the estimator a model_dir=.")
        size, parcel = arguments.count("batch_size", batch_size), Parcel.of(options)
        train = self._describe(data, columns)
        checked = None if validation_data is None else self._describe(validation_data, columns)
        is_rows = isinstance(train, inputs.Rowset)
        if shuffle is None and is_rows:
            shuffle = self._config.get("shuffle")
        batching = inputs.Batching(
            size * self._recipe.accumulate_steps,
            shuffle=None if shuffle is None else arguments.flag("shuffle", shuffle),
            drop_last=is_rows and bool(self._config.get("drop_last")),
        )
        if self._model_dir is not None:
            check_folder(self._model_dir)

        with listen() as listeners:
            return self._train(
                Supply(train, batching, "training data"),
                Supply(checked, inputs.Batching(size), "validation data") if checked else None,
                parcel,
                StateStore(self._trail(resume), self._checkpoints),
                steps_per_epoch=steps_per_epoch,
                bar=bar,
                listeners=listeners,
            )

    def _train(
        self,
        train: Supply,
        checked: Supply | None,
        options: Parcel[Any],
        journal: StateStore,
        *,
        steps_per_epoch: int | None,
        bar: bool | None,
        listeners: Listeners,
    ) -> list[Sequence[Any]]:
        crew, patience = self._crew, self._crew.settings.timeout

        def run(shape: WorkerShape) -> list[Sequence[Any]]:
            self._shape = shape
            with crew.starting(shape, train, checked):
                feeds = train.feed(display), checked.feed(display) if checked else None
            attempt = journal.attempt(train.order([self.seed, steps_per_epoch]))
            earlier = [list(map(self._decode_stats, ranks)) for ranks in journal.results]
            by_rank = crew.fit(shape, display, feeds, options, attempt, journal.receive)
            return [*earlier, *zip(*by_rank, strict=True)]

        def on_restart() -> None:
            journal.count_restart()
            display.restart()

        try:
            with self._display("fit", bar, listeners) as display:
                epochs = run_with_retries(crew, run, on_restart)
        except BaseException as error:
            if journal.latest is not None:
                crew.adopt(journal.latest)
            if self._checkpoints is not None:
                self._checkpoints.wait(
                    patience if isinstance(error, Exception) else _INTERRUPT_SECONDS
                )
            raise
        journal.finish()
        if self._checkpoints is not None:
            self._checkpoints.flush(patience)
        return epochs

    def _trail(self, resume: bool) -> ResumePoint:
        """Where a call of fit begins. The estimator is left as the workers are to be built."""
        crew, saved = self._crew, None
        if resume and self._checkpoints is not None:
            self._checkpoints.flush(crew.settings.timeout)
            saved = self._checkpoints.newest()
        if saved is None:
            return ResumePoint(start=crew.snapshot)
        try:
            crew.blueprint.build_alone(saved.midway or saved.start, predict_only=False)
        except CheckpointError as error:
            raise CheckpointError(
                f"The checkpoints in {self._model_dir and self._model_dir.shown} are of another "
                f"model. Give this one a model_dir of its own. {error}"
            ) from None
        # Of a call's first epoch, the start is the estimator as that call found it.
        found = crew.snapshot if saved.start.bookmark else saved.start
        seed = saved.start.seed if self._given_seed is None else self._given_seed
        crew.snapshot = replace(found, seed=seed)
        return saved

    def _decode_stats(self, content: bytes) -> Any:
        """One worker's statistics of one epoch, from a bookmark."""
        raise NotImplementedError

    def _evaluate(
        self, data: Any, columns: Columns, *, batch_size: int, options: Any, bar: bool | None
    ) -> list[Any]:
        batching = inputs.Batching(arguments.count("batch_size", batch_size))
        parcel = Parcel.of(options)
        supply = Supply(self._describe(data, columns), batching, "data to evaluate")

        def run(shape: WorkerShape) -> list[Any]:
            with self._crew.starting(shape, supply):
                feed = supply.feed(display)
            return self._crew.evaluate(shape, display, feed, parcel)

        with self._display("evaluate", bar) as display:
            return run_with_retries(self._crew, run, display.restart)

    def _predict(
        self,
        data: Any,
        columns: Columns,
        *,
        batch_size: int,
        output_cols: Any,
        options: Any,
        bar: bool | None,
    ) -> Any:
        size, parcel = arguments.count("batch_size", batch_size), Parcel.of(options)
        names = predictions.output_names(output_cols)
        if isinstance(data, Blocks):
            raise ArgumentError("predict takes the DataFrame itself, to add its columns to it.")
        rows = inputs.Rowset(data, self._suited(columns), labelled=False)
        if rows.scattered is not None:
            return self._predict_scattered(rows, self._scoring(rows, parcel, size), names)
        if not inputs.is_spark(data):
            feed, blocks = rows.feed(inputs.Batching(size), None)

            def run(shape: WorkerShape) -> Output:
                return self._crew.predict(shape, display, feed, parcel)

            with self._display("predict", bar) as display:
                output = (
                    run_with_retries(self._crew, run, display.restart) if blocks.num_rows else None
                )
            return predictions.beside(data, self._or_last(output, names), names)

        transfer.check_session(data)
        spark_names.arrow_types(data.schema)  # of the columns that are carried through
        scoring, used = self._scoring(rows, parcel, size), rows.selection.names
        sample = self._or_last(self._prober.sample(data, used, scoring), names)
        return spark_predict.with_predictions(data, used, scoring, sample, names)

    def _predict_scattered(
        self, rows: inputs.Rowset, scoring: Scoring, names: list[str] | None
    ) -> Any:
        assert rows.scattered is not None
        if (row := rows.scattered.first_row()) is not None:
            rows.check_types_of(row)
        sample = self._or_last(None if row is None else scoring.probe(row), names)
        return rows.scattered.with_predictions(scoring, sample, names)

    def _scoring(self, rows: inputs.Rowset, options: Parcel[Any], batch_size: int) -> Scoring:
        return Scoring(
            blueprint=self._crew.blueprint,
            snapshot=self._weights_of(self._snapshot()),
            selection=rows.parcel,
            options=options,
            batch_size=batch_size,
            use_gpu=self._crew.settings.use_gpu,
        )

    def _or_last(self, output: Output | None, names: list[str] | None) -> Output:
        if output is None:
            return predictions.without_rows(self._last_output, names)
        self._last_output = predictions.without_rows(output, None)
        return output

    def _describe(self, data: Any, columns: Columns) -> inputs.Rowset | inputs.Creator:
        described = inputs.describe(data, self._suited(columns))
        if isinstance(described, inputs.Rowset):
            self._check_loader_settings(described.selection)
        return described

    def _suited(self, columns: Columns) -> Columns:
        """Says which kinds of column the framework takes."""
        raise NotImplementedError

    def _check_loader_settings(self, selection: Selection) -> None:
        """Those of a torch DataLoader's in the config that change what a batch of rows is."""
        raise NotImplementedError

    def _display(self, label: str, bar: bool | None, listeners: Listeners | None = None) -> Display:
        bar = bool(bar) if self._log_level > logging.INFO else bar
        return Display(label, bar=bar, log_level=self._log_level, listeners=listeners)

    def _snapshot(self) -> Snapshot:
        """With its state. Before any call, the creators run here, so that no worker must start."""
        crew = self._crew
        if crew.snapshot.state is None:
            first = crew.blueprint.build_alone(crew.snapshot, predict_only=False).snapshot()
            # A learning rate of `rate * hvd.size()` is wrong here, and must not reach the workers.
            crew.snapshot = self._weights_of(first) if crew.blueprint.uses_horovod else first
        return crew.snapshot

    def _restore(self, snapshot: Snapshot, blueprint: Blueprint | None = None) -> None:
        """Changes nothing unless the snapshot fits the model."""
        if self._given_seed is not None:
            snapshot = replace(snapshot, seed=self._given_seed)
        blueprint = blueprint or self._crew.blueprint
        blueprint.build_alone(snapshot, predict_only=False)
        self._crew.blueprint, self._crew.snapshot = blueprint, snapshot

    def _weights_of(self, snapshot: Snapshot) -> Snapshot:
        """Only what predicting needs."""
        raise NotImplementedError
