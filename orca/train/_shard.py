"""A worker's part of a data set, as a loop sees it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from learn.distributed.worker_info import WorkerInfo
from learn.errors import ArgumentError
from learn.own_loop import backends
from learn.own_loop.batch_forms import ByName, Form, ForModel
from learn.own_loop.reader import Reader, Reading
from orca.data._convert.selection import ColumnArguments, check_column_name
from orca.learn import _arguments as arguments

if TYPE_CHECKING:
    from learn.own_loop.pytorch import Loader

Transform = Callable[[dict[str, Any]], Any]

_PREFETCH = 4
_FLOATS = ("float16", "float32", "float64")


class DatasetShard:
    """Made by `get_dataset_shard`. Each pass over it is the next epoch, in a new order.

    In an epoch, each row goes to one worker, once, and all workers get as many batches.
    """

    def __init__(self, reader: Reader, worker_info: WorkerInfo, epoch: int | None = None) -> None:
        self._reader, self._worker_info, self._epoch = reader, worker_info, epoch

    @property
    def epoch(self) -> int:
        """The number, from 0, of the epoch that the next pass reads."""
        return self._reader.position.next_epoch if self._epoch is None else self._epoch

    @property
    def columns(self) -> list[str]:
        """The names of all the data set's columns."""
        return self._reader.source.schema.names

    def count(self) -> int:
        """This worker's rows. The workers' counts differ by at most one."""
        return self._reader.rows

    def steps(self, batch_size: int, *, drop_last: bool = False) -> int:
        """The batches of an epoch, the same on every worker."""
        size = arguments.count("batch_size", batch_size)
        return self._reader.steps(size, arguments.flag("drop_last", drop_last))

    def set_epoch(self, epoch: int) -> None:
        """Makes the next pass read this epoch. Those after it go on from there."""
        self._epoch = None
        self._reader.position.set_epoch(arguments.count("epoch", epoch, least=0))

    def stats(self) -> dict[str, float]:
        """Of all passes so far: the seconds spent waiting for a batch, and the data's rate."""
        return self._reader.waits.summary()

    def iter_epochs(
        self, epochs: int | None = None, *, start: int | None = None
    ) -> Iterator[DatasetShard]:
        """A shard for each epoch below `epochs`, or without end. It always reads that `epoch`.

        They begin at `start`: by default 0, or, for the call that was open when the checkpoint
        was reported, the first that it had not finished.
        """
        stop = arguments.optional_count("epochs", epochs, least=0)
        first = arguments.optional_count("start", start, least=0)
        numbers = self._reader.position.epochs(first, stop)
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
        """One epoch, as dicts of NumPy arrays by column name. `batch_size` is each worker's.

        `transform` maps each dict to what the loop gets. It runs on another thread, `prefetch`
        batches at a time; with 0, on the loop's. `first_step` skips so many batches. By default a
        restarted loop skips those that it had read when its checkpoint was reported.
        """
        form = self._by_name(columns, floats)
        reading = self._reading(form, transform, batch_size, shuffle, drop_last, prefetch)
        return self._reader.read(reading, self._epoch, self._first_step(first_step))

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
        """Stands in for a DataLoader: `(x, y)` with `feature_cols`, or else dicts of tensors.

        They lie on `device`, by default this worker's. Text comes as a list. `first_step` holds
        for the first pass.
        """
        asked = _columns(feature_cols, label_cols, transform, allow_nan)
        form, after = self._for_tensors(asked, columns, floats)
        torch_side = backends.side("torch")
        return torch_side.Loader(
            self._reader,
            self._reading(form, after, batch_size, shuffle, drop_last, prefetch),
            epoch=self._epoch,
            first_step=self._first_step(first_step),
            device=torch_side.device(self._worker_info) if device is None else device,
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
        """A `tf.data.Dataset` of the batches that `to_torch` gives.

        With a `strategy` it is a distributed one, as Keras's `fit` needs it: epoch follows epoch
        without end, so pass `steps_per_epoch`. That of a shard from `iter_epochs` does end.
        The shapes are the first row's, unless `output_signature` gives them, as it must if
        `transform` pads each batch to a length of its own.
        """
        asked = _columns(feature_cols, label_cols, transform, allow_nan)
        form, after = self._for_tensors(asked, columns, floats)
        reading = self._reading(form, after, batch_size, shuffle, drop_last, prefetch)
        skipped = self._reader.first_step(reading, self.epoch, self._first_step(first_step))
        if skipped and first_step is None and strategy is None and self._epoch is None:
            raise ArgumentError(
                f"The checkpoint was reported {skipped} batch(es) into epoch {self.epoch}, and "
                "Keras's fit would take the rest of that epoch for the length of every epoch. "
                "Call to_tf on each shard of iter_epochs, or pass strategy=. To read the whole "
                "epoch again, pass first_step=0."
            )
        return backends.side("tensorflow").dataset(
            self._reader,
            reading,
            epoch=self._epoch,
            first_step=skipped or first_step,
            strategy=strategy,
            signature=output_signature,
        )

    def __repr__(self) -> str:
        return f"DatasetShard({self._reader.source.name!r}, {self.count():,} rows)"

    def _first_step(self, given: int | None) -> int | None:
        first_step = arguments.optional_count("first_step", given, least=0)
        self._reader.check_first_step(first_step or 0)
        return first_step

    def _by_name(self, columns: Sequence[str] | None, floats: str | None) -> ByName:
        known = self.columns
        wanted = known if columns is None else [columns] if isinstance(columns, str) else columns
        names = list(dict.fromkeys(check_column_name("columns", name, known) for name in wanted))
        if not names:
            raise ArgumentError("columns= is empty. Name some, or leave it out to read all.")
        return ByName(names, floats and arguments.choice("floats", floats, _FLOATS))

    def _for_tensors(
        self, asked: ColumnArguments, columns: Sequence[str] | None, floats: str
    ) -> tuple[Form, Transform | None]:
        """The form, and the transform if the form does not apply it itself."""
        form: Form
        if asked.feature_cols is None and asked.label_cols is None:
            after = asked.transform
            form = replace(self._by_name(columns, floats), keeps_uint64=after is not None)
        elif columns is not None:
            raise ArgumentError("Pass columns= for dicts, or feature_cols= for (x, y), not both.")
        else:
            floats = arguments.choice("floats", floats, _FLOATS)
            form, after = ForModel(asked.resolve(self.columns), floats), None
        if asked.transform is None:
            self._reader.source.check(form.names, allow_nan=asked.allow_nan)
        return form, after

    def _reading(
        self,
        form: Form,
        transform: Transform | None,
        batch_size: int,
        shuffle: bool,
        drop_last: bool,
        prefetch: int,
    ) -> Reading:
        self.steps(batch_size, drop_last=drop_last)  # which checks both
        reading = Reading(
            form=form,
            batch_size=int(batch_size),
            shuffle=arguments.flag("shuffle", shuffle),
            drop_last=bool(drop_last),
            prefetch=arguments.count("prefetch", prefetch, least=0),
        )
        checked = ColumnArguments(transform=transform).transform
        return reading if checked is None else reading.then(checked)


def _columns(
    features: Any, labels: Any, transform: Transform | None, allow_nan: bool
) -> ColumnArguments:
    return ColumnArguments(
        feature_cols=features,
        label_cols=labels,
        transform=transform,
        allow_nan=arguments.flag("allow_nan", allow_nan),
        takes_names=True,
    )
