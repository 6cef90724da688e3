"""The driver's side of an estimator, written once for every framework."""

from __future__ import annotations

import logging
import secrets
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from importlib.util import find_spec
from types import TracebackType
from typing import TYPE_CHECKING, Any, ClassVar, Self

import pandas as pd

from learn.data.columns import Selection
from learn.errors import ArgumentError, CheckpointError
from learn.prediction.outputs import Output
from learn.runner import RunnerFactory
from learn.serialization import Serialized
from learn.state.snapshot import Snapshot
from learn.step_options import StepOptions
from orca._predict import output_columns, spark
from orca._predict.scoring import ScoringSpec
from orca.data import storage
from orca.data._blocks import transfer
from orca.data._blocks.blocks import Blocks
from orca.data._convert import inputs, spark_columns
from orca.data._convert.selection import ColumnArguments
from orca.learn import _arguments as arguments
from orca.learn._converted_data import ConvertedData
from orca.learn._fit_request import FitRequest
from orca.learn._output_folder import check_folder
from orca.learn._recovery import last_fit
from orca.learn._recovery.checkpoint_file import SavedRun, StateFormat
from orca.learn._recovery.digest import digest
from orca.learn._recovery.job import Job
from orca.learn._recovery.model_description import (
    Describer,
    ModelDescription,
)
from orca.learn._recovery.retries import run_with_retries
from orca.learn._recovery.runs import RunTracker
from orca.learn._recovery.state_store import StateStore
from orca.learn._reporting import history as _history
from orca.learn._reporting import summary
from orca.learn._reporting.file_writer import FileWriter
from orca.learn._reporting.progress import Display, Listeners
from orca.learn._workers import WorkerManager, WorkerSettings
from ray_context.sizing import WorkerShape

if TYPE_CHECKING:
    from matplotlib.figure import Figure

LAST = "last.ckpt"


class BaseEstimator:
    """A framework adds its signatures, its file format and `get_model`."""

    _states: ClassVar[StateFormat]
    _describer: ClassVar[Describer]
    _drawn_places: Collection[int] = ()  # see ModelDescription

    def __init__(
        self,
        factory: RunnerFactory,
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
        step_options: StepOptions,
    ) -> None:
        settings = WorkerSettings(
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
        self._manager = WorkerManager(factory, first, settings)
        self._shape = self._manager.shape()  # refuses at once what can never fit
        self._config, self._step_options = config, step_options
        self._model_dir = None if model_dir is None else storage.resolve(model_dir)
        self._runs = (
            RunTracker(self._model_dir, self._states, settings.timeout) if self._model_dir else None
        )
        self._description: ModelDescription | None = None
        # The step of the last load, and a hash of the file if it gave only some of the weights.
        self._loaded: tuple[int, str | None] | None = None
        self._load_conflict: str | None = None  # why fit must not train on from a loaded file
        self._log_level = arguments.count("log_level", log_level, least=0)
        self._last_output: Output | None = None
        self._prober = spark.ProbeCache()

    @property
    def num_workers(self) -> int:
        """How many workers a call would ask for now, on all nodes together."""
        return self._manager.shape().workers

    @property
    def seed(self) -> int:
        """Decides the first weights and the order of the rows. Drawn once if it was not given."""
        return self._manager.snapshot.seed

    @property
    def remote_workers(self) -> list[Any]:
        """The runners, as handles for `.method.remote()`. They last until the workers are freed."""
        return self._manager.remote_workers()

    @property
    def history(self) -> pd.DataFrame:
        """A new frame with a row for each epoch of every `fit` so far, indexed by epoch from 1.

        The columns are the numbers among the epochs' statistics, with losses and metrics first.
        """
        return _history.frame(self._manager.snapshot.history)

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
        from orca.learn._reporting.plots import draw  # only now, since matplotlib is optional

        return draw(table, panels)

    def as_trainable(self, data: Any, **arguments: Any) -> Any:
        """For a `ray.tune.Tuner`, with `fit`'s arguments. docs/tuning.md describes it."""
        from orca.automl._trials.experiment import as_trainable  # only now, since Tune is optional

        return as_trainable(self, data, **arguments)

    def save_checkpoint(self, path: Any, /) -> Any:
        raise NotImplementedError

    def shutdown(self, force: bool = False) -> None:
        """Ends the workers and frees their cores. The model stays, and a later call starts anew."""
        self._manager.dismiss()

    def __repr__(self) -> str:
        return str(summary.table_of(self, in_full=False))

    def _repr_html_(self) -> str:
        return summary.table_of(self, in_full=True).html()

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
        request: FitRequest,
        listen: Callable[[], AbstractContextManager[Listeners]] = lambda: nullcontext({}),
    ) -> list[Sequence[Any]]:
        """Returns each worker's statistics for each epoch of the call.

        `listen` starts the halves of callbacks that run here, once the arguments have passed.
        """
        if arguments.flag("resume", request.resume) and self._model_dir is None:
            raise ArgumentError("resume=True needs checkpoints. Give the estimator a model_dir=.")
        size = arguments.count("batch_size", request.batch_size)
        options = Serialized.of(request.options)
        with self._manager.lock:
            if self._load_conflict is not None:
                raise ArgumentError(self._load_conflict)
            train, validation = self._supplies(request, size)
            if self._model_dir is not None:
                check_folder(self._model_dir)
            files = FileWriter()
            with ExitStack() as stack:
                listeners = stack.enter_context(listen())
                epochs = self._train(train, validation, request, options, listeners, files)
                # The last writes run from the bottom up, and each even if another fails.
                with _saying_that_the_model_is_kept(), ExitStack() as writes:
                    if self._model_dir is not None and self._runs is not None:
                        writes.callback(self._runs.flush)
                        writes.callback(self.save_checkpoint, str(self._model_dir / LAST))
                    writes.callback(stack.close)
                    writes.callback(files.flush)
        return epochs

    def _supplies(
        self, request: FitRequest, batch_size: int
    ) -> tuple[ConvertedData, ConvertedData | None]:
        """Checks the training and the validation data, and says how each is to be batched."""
        train = self._describe(request.data, request.columns)
        is_rows, shuffle = isinstance(train, inputs.TableInput), request.shuffle
        if shuffle is None and is_rows:
            shuffle = self._config.get("shuffle")
        batching = inputs.BatchOptions(
            batch_size * self._step_options.accumulate_steps,
            shuffle=None if shuffle is None else arguments.flag("shuffle", shuffle),
            drop_last=is_rows and bool(self._config.get("drop_last")),
        )
        validation = None
        if request.validation_data is not None:
            described = self._describe(request.validation_data, request.columns)
            validation = ConvertedData(
                described, inputs.BatchOptions(batch_size), "validation data"
            )
        return ConvertedData(train, batching, "training data"), validation

    def _train(
        self,
        train: ConvertedData,
        validation: ConvertedData | None,
        request: FitRequest,
        options: Serialized[Any],
        listeners: Listeners,
        files: FileWriter,
    ) -> list[Sequence[Any]]:
        manager, store = self._manager, StateStore()

        def run(shape: WorkerShape) -> list[Sequence[Any]]:
            self._shape = shape
            with manager.starting(shape, train, validation):
                feeds = train.feed(display), validation.feed(display) if validation else None
            if not store.has_begun:  # only now, since a run's identity includes its rows
                metadata = last_fit.record(train.selection) | self._fit_metadata(request)
                store.begin(*self._resume_point(train, validation, request), metadata)
            attempt = store.attempt(train.order([self.seed, request.steps_per_epoch]))
            earlier = [list(map(self._decode_stats, ranks)) for ranks in store.results]
            by_rank = manager.fit(shape, display, feeds, options, attempt, store.receive, files)
            return [*earlier, *zip(*by_rank, strict=True)]

        def on_restart() -> None:
            store.count_restart()
            display.restart()

        try:
            with self._display("fit", request.bar, listeners) as display:
                epochs = run_with_retries(manager, run, on_restart)
        except BaseException as error:
            if store.latest is not None:
                manager.adopt(store.latest)
            if self._runs is not None:
                self._runs.wait_after(error)
            if (failure := files.retry()) is not None:
                error.add_note(f"A callback's file was not written. {failure}")
            raise
        store.finish()
        return epochs

    def _resume_point(
        self, train: ConvertedData, validation: ConvertedData | None, request: FitRequest
    ) -> tuple[SavedRun, Callable[[SavedRun], None]]:
        """Returns where the call begins, and the function that saves its progress."""
        manager = self._manager
        if self._runs is None:
            return SavedRun(start=manager.snapshot), lambda point: None
        job = Job(request, train, validation, self._model_description(), self._given_seed)
        point, manager.snapshot = self._runs.begin(job, manager.snapshot, self._start_hash())
        return point, self._runs.save

    def _start_hash(self) -> str | None:
        """Returns a hash of the state that a fit would start from, or None for a new model."""
        snapshot, (step, file_hash) = self._manager.snapshot, self._loaded or (0, None)
        if snapshot.global_step == step and (self._loaded is None or file_hash):
            return file_hash  # the other weights come from a seed, which may be a drawn one
        return self._model_description().hash_of(snapshot)

    def _model_description(self) -> ModelDescription:
        if self._description is None or self._description.factory is not self._manager.factory:
            self._description = ModelDescription(
                self._manager.factory, self._describer, self._drawn_places
            )
        return self._description

    def _fit_metadata(self, request: FitRequest) -> dict[str, Any]:
        """Returns the framework's own additions to the metadata of the call's snapshots."""
        return {}

    def _decode_stats(self, content: bytes) -> Any:
        """One worker's statistics of one epoch, from a bookmark."""
        raise NotImplementedError

    def _evaluate(
        self,
        data: Any,
        columns: ColumnArguments,
        *,
        batch_size: int,
        options: Any,
        bar: bool | None,
    ) -> list[Any]:
        batching = inputs.BatchOptions(arguments.count("batch_size", batch_size))
        parcel = Serialized.of(options)

        def run(shape: WorkerShape) -> list[Any]:
            with self._manager.starting(shape, supply):
                feed = supply.feed(display)
            return self._manager.evaluate(shape, display, feed, parcel)

        with self._manager.lock:
            supply = ConvertedData(self._describe(data, columns), batching, "data to evaluate")
            with self._display("evaluate", bar) as display:
                return run_with_retries(self._manager, run, display.restart)

    def _predict(
        self,
        data: Any,
        columns: ColumnArguments,
        *,
        batch_size: int,
        output_cols: Any,
        options: Any,
        bar: bool | None,
    ) -> Any:
        size, parcel = arguments.count("batch_size", batch_size), Serialized.of(options)
        names = output_columns.output_names(output_cols)
        if isinstance(data, Blocks):
            raise ArgumentError("predict takes the DataFrame itself, to add its columns to it.")
        rows = inputs.TableInput(data, self._with_last_fit(columns, labelled=False), labelled=False)
        if rows.distributed is not None:
            return self._predict_scattered(rows, self._scoring(rows, parcel, size), names)
        if not inputs.is_spark_frame(data):
            feed, blocks = rows.feed(inputs.BatchOptions(size), None)

            def run(shape: WorkerShape) -> Output:
                return self._manager.predict(shape, display, feed, parcel)

            with self._manager.lock, self._display("predict", bar) as display:
                output = (
                    run_with_retries(self._manager, run, display.restart)
                    if blocks.num_rows
                    else None
                )
            return output_columns.attach_predictions(data, self._or_last(output, names), names)

        transfer.check_session(data)
        spark_columns.arrow_types(data.schema)  # of the columns that are carried through
        scoring, used = self._scoring(rows, parcel, size), rows.selection.names
        probed = self._prober.probe(data, used, scoring)
        sample = self._or_last(probed, names)
        return spark.with_predictions(data, used, scoring.with_shapes_of(probed), sample, names)

    def _predict_scattered(
        self, rows: inputs.TableInput, scoring: ScoringSpec, names: list[str] | None
    ) -> Any:
        assert rows.distributed is not None
        if (row := rows.distributed.first_row()) is not None:
            rows.check_types_of(row)
        probed = None if row is None else scoring.probe(row)
        sample = self._or_last(probed, names)
        return rows.distributed.with_predictions(scoring.with_shapes_of(probed), sample, names)

    def _scoring(
        self, rows: inputs.TableInput, options: Serialized[Any], batch_size: int
    ) -> ScoringSpec:
        return ScoringSpec(
            factory=self._manager.factory,
            snapshot=self._weights_of(self._snapshot()),
            selection=rows.serialized_selection,
            options=options,
            batch_size=batch_size,
            use_gpu=self._manager.settings.use_gpu,
        )

    def _or_last(self, output: Output | None, names: list[str] | None) -> Output:
        if output is None:
            return output_columns.empty_output(self._last_output, names)
        self._last_output = output_columns.empty_output(output, None)
        return output

    def _describe(
        self, data: Any, columns: ColumnArguments
    ) -> inputs.TableInput | inputs.CreatorInput:
        described = inputs.as_input(data, self._with_last_fit(columns, labelled=True))
        if isinstance(described, inputs.TableInput):
            self._check_loader_settings(described.selection)
        return described

    def _with_last_fit(self, columns: ColumnArguments, *, labelled: bool) -> ColumnArguments:
        metadata = self._manager.snapshot.metadata
        return last_fit.with_last_columns(self._suited(columns), metadata, labelled=labelled)

    def _transform(self, given: Any, data: Any) -> Any:
        with self._manager.lock:
            return last_fit.checked_transform(given, data, self._manager.snapshot.metadata)

    def _suited(self, columns: ColumnArguments) -> ColumnArguments:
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
        manager = self._manager
        if manager.snapshot.state is None:
            first = manager.factory.build_alone(manager.snapshot, predict_only=False).snapshot()
            # A learning rate of `rate * hvd.size()` is wrong here, and must not reach the workers.
            manager.snapshot = self._weights_of(first) if manager.factory.uses_horovod else first
        return manager.snapshot

    def _restore(
        self, snapshot: Snapshot, factory: RunnerFactory | None = None, *, partly_from: Any = None
    ) -> Any:
        """Makes the snapshot the estimator's state, and returns a runner that holds it.

        Nothing changes unless the snapshot fits the model. One that says nothing of its last fit
        keeps what the estimator knows of its own. `partly_from` is the content of a file that has
        replaced only some of the estimator's weights.
        """
        manager = self._manager
        with manager.lock:
            own, loaded = map(last_fit.inputs_in, (manager.snapshot.metadata, snapshot.metadata))
            seed = snapshot.seed if self._given_seed is None else self._given_seed
            snapshot = replace(
                snapshot, seed=seed, metadata={**snapshot.metadata, **(loaded or own)}
            )
            factory = factory or manager.factory
            runner = factory.build_alone(snapshot, predict_only=False)
            file_hash = partly_from and digest((self._start_hash(), partly_from))
            manager.factory, manager.snapshot = factory, snapshot
            self._loaded, self._load_conflict = (snapshot.global_step, file_hash), None
            if self._runs is not None:
                self._runs.forget_run()
        return runner

    def _rate_factor(self) -> int:
        """Returns by how much a creator's `rate * hvd.size()` is larger on the workers."""
        return self._shape.workers if self._manager.factory.uses_horovod else 1

    def _weights_of(self, snapshot: Snapshot) -> Snapshot:
        """Only what predicting needs."""
        raise NotImplementedError


@contextmanager
def _saying_that_the_model_is_kept() -> Iterator[None]:
    try:
        yield
    except CheckpointError as error:
        raise CheckpointError(
            f"{error} Training has finished, and the estimator holds the trained model: call "
            "save_checkpoint with a path that can be written."
        ) from None
