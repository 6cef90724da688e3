"""The data sets of one run: converted once, and again if their rows are lost with a node."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from learn.errors import ArgumentError, DataError
from learn.own_loop.reader import Source
from orca.data._blocks.blocks import Blocks, is_intact
from orca.data._convert import inputs
from orca.data._convert.selection import ColumnArguments
from orca.learn import _arguments as arguments


class Datasets:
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
        # By the data's id, since one DataFrame may go by two names. They keep the rows alive.
        self._blocks: dict[int, Blocks] = {}

    def sources(self, workers: int) -> list[Source]:
        sources = [self._source(name, data) for name, data in self._given.items()]
        for source in sources:
            if source.survey.rows < workers and not source.replicated:
                raise DataError(
                    f"The data set {source.name!r} has {source.survey.rows} row(s) for {workers} "
                    "workers, so some would get an empty batch. Use fewer workers, or "
                    f"replicate=[{source.name!r}]."
                )
        return sources

    def _source(self, name: str, data: Any) -> Source:
        blocks = data if isinstance(data, Blocks) else self._converted(name, data)
        # A transform waives the checks of values, which wait until the loop has chosen columns.
        everything = ColumnArguments(feature_cols=blocks.schema.names, transform=dict)
        feed, _ = inputs.TableInput(blocks, everything).feed(
            inputs.BatchOptions(1), f"data set {name!r}"
        )
        return Source(
            name=name,
            feed=feed,
            schema=blocks.schema,
            survey=blocks.stats,
            replicated=name in self._replicated,
        )

    def _converted(self, name: str, data: Any) -> Blocks:
        key = id(data)
        if key in self._blocks:
            if is_intact(self._blocks[key]):
                return self._blocks[key]
            del self._blocks[key]  # first, to make room
        try:
            blocks = self._blocks[key] = inputs.to_blocks(data)
        except ArgumentError as error:
            raise ArgumentError(f"datasets[{name!r}] cannot be converted: {error}") from None
        return blocks
