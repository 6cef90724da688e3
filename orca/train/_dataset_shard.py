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
        """Returns the number of batches in an epoch, which is the same on every worker."""
        size = arguments.count("batch_size", batch_size)
        return self._reader.steps(size, arguments.flag("drop_last", drop_last))

    def set_epoch(self, epoch: int) -> None:
        """Makes the next pass read this epoch. Later passes count on from there."""
        self._epoch = None
        self._reader.position.set_epoch(arguments.count("epoch", epoch, least=0))

    def stats(self) -> dict[str, float]:
        """Returns the seconds spent waiting for batches and the data's rate, over all passes."""
        return self._reader.stats.summary()

    def iter_epochs(
        self, epochs: int | None = None, *, start: int | None = None
    ) -> Iterator[DatasetShard]:
        """Yields a shard for each epoch below `epochs`, or without end. Each reads only its epoch.

        The epochs begin at `start`, which is 0 by default. After a restart, the call that was open
        when the checkpoint was reported begins at the first epoch that it had not finished.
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
        """Yields one epoch as dicts of NumPy arrays by column name. `batch_size` is per worker.

        `transform` maps each dict to what the loop gets. It runs on another thread, `prefetch`
        batches at a time, or on the loop's thread if `prefetch` is 0. `first_step` skips so many
        batches. By default a restarted loop skips those that it had read when its checkpoint was
        reported.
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
        """Returns a loader that stands in for a DataLoader.

        It yields `(x, y)` with `feature_cols`, and otherwise dicts of tensors. They are on
        `device`, which is this worker's by default. Text comes as a list. `first_step` applies to
        the first pass only.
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

        With a `strategy` it is a distributed data set, as Keras's `fit` needs. It then repeats
        without end, so pass `steps_per_epoch`, unless the shard comes from `iter_epochs`. The
        shapes are taken from the first row. Pass `output_signature` if they vary, as when
        `transform` pads each batch to a length of its own.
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
