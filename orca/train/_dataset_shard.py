"""The public view of one worker's part of a data set. It checks arguments for a ShardReader."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from learn.distributed.worker_info import WorkerInfo
from learn.errors import ArgumentError
from learn.own_loop import backends
from learn.own_loop.batch_layouts import BatchLayout, DictLayout, ModelLayout
from learn.own_loop.reader import ReadOptions, ShardReader
from orca.data._convert.selection import ColumnArguments, check_column_name
from orca.learn import _arguments as arguments

if TYPE_CHECKING:
    from learn.own_loop.pytorch import Loader

Transform = Callable[[dict[str, Any]], Any]

_PREFETCH = 4
_FLOATS = ("float16", "float32", "float64")


class DatasetShard:
    """One worker's part of a data set, which `get_dataset_shard` returns.

    Each pass over it is the next epoch, in a new order. In an epoch each row goes to exactly one
    worker, and all workers get the same number of batches.
    """

    def __init__(
        self, reader: ShardReader, worker_info: WorkerInfo, epoch: int | None = None
    ) -> None:
        self._reader, self._worker_info, self._epoch = reader, worker_info, epoch

    @property
    def epoch(self) -> int:
        """The number, from 0, of the epoch that the next pass reads."""
        return self._reader.position.next_epoch if self._epoch is None else self._epoch

    @property
    def columns(self) -> list[str]:
        """The names of all the data set's columns."""
        return self._reader.dataset.schema.names

    def count(self) -> int:
        """Returns the number of this worker's rows. The workers' counts differ by at most one."""
        return self._reader.rows

    def steps(self, batch_size: int, *, drop_last: bool = False) -> int:
        """Returns the number of batches in an epoch, which is the same on every worker.

        Args:
            batch_size: The number of rows in each of this worker's batches.
            drop_last: Whether a last step that has too few rows is left out.
        """
        size = arguments.count("batch_size", batch_size)
        return self._reader.steps(size, arguments.flag("drop_last", drop_last))

    def set_epoch(self, epoch: int) -> None:
        """Chooses the epoch that the next pass reads. Later passes count on from there.

        Call it before each training pass and before no other, so that a restarted loop can tell
        them apart.

        Args:
            epoch: The number of the epoch, counted from 0. It decides the order of the rows.
        """
        self._epoch = None
        self._reader.position.set_epoch(arguments.count("epoch", epoch, least=0))

    def stats(self) -> dict[str, float]:
        """Returns how long the loop has waited for batches, over all passes so far.

        Returns:
            A dict with `wait_median`, `wait_p95`, `wait_max` and `wait_total` in seconds, and with
            `mib_per_second`, `batches` and `rows`.
        """
        return self._reader.stats.summary()

    def iter_epochs(
        self, epochs: int | None = None, *, start: int | None = None
    ) -> Iterator[DatasetShard]:
        """Yields a shard for each epoch. Each reads only its own epoch, which its `epoch` gives.

        After a restart, the call that was open when the checkpoint was reported begins at the first
        epoch that it had not finished.

        Args:
            epochs: The number of the epoch at which to stop. By default, the epochs never end.
            start: The number of the first epoch. The default is 0, or after a restart, as above.
        """
        stop = arguments.optional_count("epochs", epochs, least=0)
        first = arguments.optional_count("start", start, least=0)
        numbers = self._reader.position.iter_epochs(first, stop)
        return (DatasetShard(self._reader, self._worker_info, n) for n in numbers)

    def iter_batches(
        self,
        batch_size: int = 32,
        *,
        columns: Sequence[str] | None = None,
        transform: Transform | None = None,
        floats: str | None = None,
        shuffle: bool = True,
        drop_last: bool = False,
        prefetch: int = _PREFETCH,
        first_step: int | None = None,
    ) -> Iterator[Any]:
        """Yields the batches of one epoch, as dicts of NumPy arrays by column name.

        Text, rows of varying length and nulls come in object arrays, except that a null float is
        NaN.

        Args:
            batch_size: The number of rows in each of this worker's batches.
            columns: The columns to read. By default, all are read.
            transform: A function that turns each dict into what the loop gets.
            floats: The type of float columns: "float16", "float32" or "float64". By default, they
                keep their precision.
            shuffle: Whether each epoch has the rows in a new random order.
            drop_last: Whether to leave out a last step that has too few rows.
            prefetch: How many batches another thread prepares at a time, ahead of the loop. With 0,
                the loop's own thread prepares them.
            first_step: The number of batches to skip. By default, a restarted loop skips those that
                it had read when its checkpoint was reported.
        """
        layout = self._dict_layout(columns, floats)
        options = self._read_options(layout, transform, batch_size, shuffle, drop_last, prefetch)
        return self._reader.read(options, self._epoch, self._validate_first_step(first_step))

    def to_torch(
        self,
        batch_size: int = 32,
        *,
        feature_cols: Any = None,
        label_cols: Any = None,
        columns: Sequence[str] | None = None,
        transform: Transform | None = None,
        floats: str = "float32",
        allow_nan: bool = False,
        shuffle: bool = True,
        drop_last: bool = False,
        prefetch: int = _PREFETCH,
        first_step: int | None = None,
        device: Any = None,
    ) -> Loader:
        """Returns a loader that can take the place of a `DataLoader`. Each pass is one epoch.

        It yields `(x, y)` if `feature_cols` is given, and otherwise dicts of tensors by column
        name, in which text is a list. The loader has a length and `set_epoch`, and its `skip(n)`
        sets `first_step` for the next pass.

        Args:
            batch_size: The number of rows in each of this worker's batches.
            feature_cols: The columns of `x`. A flat list is stacked into one tensor, and a nested
                list gives a tuple of tensors.
            label_cols: The columns of `y`, by the same rule.
            columns: The columns of each dict, if there are no `feature_cols`. By default, all are
                read.
            transform: A function of each batch's dict of arrays. With `feature_cols` it must return
                such a dict, as for an estimator. Otherwise it returns what the loop gets.
            floats: The type of float tensors: "float16", "float32" or "float64".
            allow_nan: Whether a null or a NaN is passed on as NaN. By default it is a `DataError`,
                unless there is a `transform`.
            shuffle: Whether each epoch has the rows in a new random order.
            drop_last: Whether to leave out a last step that has too few rows.
            prefetch: How many batches another thread prepares at a time, ahead of the loop. With 0,
                the loop's own thread prepares them.
            first_step: The number of batches to skip in the first pass. By default, a restarted
                loop skips those that it had read when its checkpoint was reported.
            device: The device of the tensors. The default is this worker's.
        """
        column_arguments = _column_arguments(feature_cols, label_cols, transform, allow_nan)
        layout, transform = self._tensor_layout(column_arguments, columns, floats)
        pytorch = backends.framework_module("torch")
        return pytorch.Loader(
            self._reader,
            self._read_options(layout, transform, batch_size, shuffle, drop_last, prefetch),
            epoch=self._epoch,
            first_step=self._validate_first_step(first_step),
            device=pytorch.device(self._worker_info) if device is None else device,
        )

    def to_tf(
        self,
        batch_size: int = 32,
        *,
        feature_cols: Any = None,
        label_cols: Any = None,
        columns: Sequence[str] | None = None,
        transform: Transform | None = None,
        floats: str = "float32",
        allow_nan: bool = False,
        shuffle: bool = True,
        drop_last: bool = False,
        prefetch: int = _PREFETCH,
        first_step: int | None = None,
        strategy: Any = None,
        output_signature: Any = None,
    ) -> Any:
        """Returns a `tf.data.Dataset` of the same batches as `to_torch` yields.

        Args:
            batch_size: The number of rows in each of this worker's batches.
            feature_cols: The columns of `x`. A flat list is stacked into one tensor, and a nested
                list gives a tuple of tensors.
            label_cols: The columns of `y`, by the same rule.
            columns: The columns of each dict, if there are no `feature_cols`. By default, all are
                read.
            transform: A function of each batch's dict of arrays. With `feature_cols` it must return
                such a dict, as for an estimator. Otherwise it returns what the loop gets.
            floats: The type of float tensors: "float16", "float32" or "float64".
            allow_nan: Whether a null or a NaN is passed on as NaN. By default it is a `DataError`,
                unless there is a `transform`.
            shuffle: Whether each epoch has the rows in a new random order.
            drop_last: Whether to leave out a last step that has too few rows.
            prefetch: How many batches another thread prepares at a time, ahead of the loop. With 0,
                the loop's own thread prepares them.
            first_step: The number of batches to skip in the first pass. By default, a restarted
                loop skips those that it had read when its checkpoint was reported.
            strategy: The `MultiWorkerMirroredStrategy`, which Keras's `fit` needs on several
                workers. The result is then a distributed data set. It repeats without end unless
                the shard comes from `iter_epochs`, so pass
                `steps_per_epoch=shard.steps(batch_size)` to `fit`.
            output_signature: The `tf.TensorSpec`s of a batch. By default, the shapes are taken from
                the first row. Pass it if they vary, as when `transform` pads each batch to a length
                of its own.
        """
        column_arguments = _column_arguments(feature_cols, label_cols, transform, allow_nan)
        layout, transform = self._tensor_layout(column_arguments, columns, floats)
        options = self._read_options(layout, transform, batch_size, shuffle, drop_last, prefetch)
        skipped = self._reader.steps_to_skip(
            options, self.epoch, self._validate_first_step(first_step)
        )
        if skipped and first_step is None and strategy is None and self._epoch is None:
            raise ArgumentError(
                f"The checkpoint was reported {skipped} batch(es) into epoch {self.epoch}, and "
                "Keras's fit would take the rest of that epoch for the length of every epoch. "
                "Call to_tf on each shard of iter_epochs, or pass strategy=. To read the whole "
                "epoch again, pass first_step=0."
            )
        return backends.framework_module("tensorflow").make_dataset(
            self._reader,
            options,
            epoch=self._epoch,
            first_step=skipped or first_step,
            strategy=strategy,
            signature=output_signature,
        )

    def __repr__(self) -> str:
        return f"DatasetShard({self._reader.dataset.name!r}, {self.count():,} rows)"

    def _validate_first_step(self, given: int | None) -> int | None:
        first_step = arguments.optional_count("first_step", given, least=0)
        self._reader.check_first_step(first_step or 0)
        return first_step

    def _dict_layout(self, columns: Sequence[str] | None, floats: str | None) -> DictLayout:
        known = self.columns
        wanted = known if columns is None else [columns] if isinstance(columns, str) else columns
        names = list(dict.fromkeys(check_column_name("columns", name, known) for name in wanted))
        if not names:
            raise ArgumentError("columns= is empty. Name some, or leave it out to read all.")
        return DictLayout(names, floats and arguments.choice("floats", floats, _FLOATS))

    def _tensor_layout(
        self, column_arguments: ColumnArguments, columns: Sequence[str] | None, floats: str
    ) -> tuple[BatchLayout, Transform | None]:
        """Returns the layout of a batch, and the transform unless the layout applies it."""
        layout: BatchLayout
        if column_arguments.feature_cols is None and column_arguments.label_cols is None:
            transform = column_arguments.transform
            layout = replace(self._dict_layout(columns, floats), keeps_uint64=transform is not None)
        elif columns is not None:
            raise ArgumentError("Pass columns= for dicts, or feature_cols= for (x, y), not both.")
        else:
            floats = arguments.choice("floats", floats, _FLOATS)
            layout, transform = ModelLayout(column_arguments.resolve(self.columns), floats), None
        if column_arguments.transform is None:
            self._reader.dataset.check_columns(layout.names, allow_nan=column_arguments.allow_nan)
        return layout, transform

    def _read_options(
        self,
        layout: BatchLayout,
        transform: Transform | None,
        batch_size: int,
        shuffle: bool,
        drop_last: bool,
        prefetch: int,
    ) -> ReadOptions:
        self.steps(batch_size, drop_last=drop_last)  # This checks both arguments.
        options = ReadOptions(
            layout=layout,
            batch_size=int(batch_size),
            shuffle=arguments.flag("shuffle", shuffle),
            drop_last=bool(drop_last),
            prefetch=arguments.count("prefetch", prefetch, least=0),
        )
        transform = ColumnArguments(transform=transform).transform  # This checks its type.
        return options if transform is None else options.with_transform(transform)


def _column_arguments(
    features: Any, labels: Any, transform: Transform | None, allow_nan: bool
) -> ColumnArguments:
    return ColumnArguments(
        feature_cols=features,
        label_cols=labels,
        transform=transform,
        allow_nan=arguments.flag("allow_nan", allow_nan),
        takes_names=True,
    )
