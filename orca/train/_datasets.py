"""Converts the `datasets=` of a run to blocks in the object store."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from learn.errors import ArgumentError, DataError
from learn.own_loop.reader import DatasetFeed
from orca.data._blocks.blocks import Blocks, is_intact
from orca.data._convert import inputs
from orca.data._convert.selection import ColumnArguments
from orca.learn import _arguments as arguments


class Datasets:
    """The data sets of one run. Each is converted once, and again if a node is lost with it."""

    def __init__(self, datasets: Any, replicate: Any) -> None:
        datasets = {} if datasets is None else datasets
        if not isinstance(datasets, Mapping) or not all(isinstance(key, str) for key in datasets):
            raise ArgumentError(
                f"datasets= takes a dict by name, such as {{'train': df}}, not {type(datasets)}."
            )
        if isinstance(replicate, str) or not isinstance(replicate, Iterable | None):
            replicate = [replicate]
        self._given = dict(datasets)
        self._replicated = {
            arguments.choice("A name in replicate=", name, datasets) for name in replicate or ()
        }
        # These keep the rows alive. The key is the data's id, as a DataFrame may have two names.
        self._blocks: dict[int, Blocks] = {}

    def feeds(self, workers: int) -> list[DatasetFeed]:
        """Returns what the workers need to read each data set, converting it if need be."""
        feeds = [self._feed(name, data) for name, data in self._given.items()]
        for dataset in feeds:
            if dataset.stats.rows < workers and not dataset.replicated:
                raise DataError(
                    f"The data set {dataset.name!r} has {dataset.stats.rows} row(s) for {workers} "
                    "workers, so some would get an empty batch. Use fewer workers, or "
                    f"replicate=[{dataset.name!r}]."
                )
        return feeds

    def _feed(self, name: str, data: Any) -> DatasetFeed:
        blocks = data if isinstance(data, Blocks) else self._to_blocks(name, data)
        # Any transform turns off the checks of values, which must wait for the loop's columns.
        all_columns = ColumnArguments(feature_cols=blocks.schema.names, transform=dict)
        table = inputs.TableInput(blocks, all_columns)
        feed, _ = table.feed(inputs.BatchOptions(1), f"data set {name!r}")
        return DatasetFeed(
            name=name,
            feed=feed,
            schema=blocks.schema,
            stats=blocks.stats,
            replicated=name in self._replicated,
        )

    def _to_blocks(self, name: str, data: Any) -> Blocks:
        key = id(data)
        if key in self._blocks:
            if is_intact(self._blocks[key]):
                return self._blocks[key]
            del self._blocks[key]  # This comes first, to make room in the object store.
        try:
            blocks = self._blocks[key] = inputs.to_blocks(data)
        except ArgumentError as error:
            raise ArgumentError(f"datasets[{name!r}] cannot be converted: {error}") from None
        return blocks
