"""Fits a preprocessor on converted rows, and checks other converted rows against a fitted one."""

from __future__ import annotations

import sys
from typing import Any

from learn.data.columns import Selection
from learn.data.preprocessor import FittedPreprocessor, Preprocessor
from orca.data._blocks.blocks import Blocks

_SUMMARIES_MERGED_AT_ONCE = 16


def fit_preprocessor(selection: Selection, blocks: Blocks) -> FittedPreprocessor:
    """Fits the selection's preprocessor on the blocks, in parallel where they are stored."""
    from orca.data._blocks.summaries import map_parts  # This imports Ray.

    assert isinstance(selection.preprocessor, Preprocessor)
    fitter = selection.preprocessor.fitter(
        blocks.schema, selection.feature_names, selection.label_names, _spark_time_zone()
    )
    # A summary on level n covers 16**n parts. So a large vocabulary is merged only a few times.
    levels: list[list[Any]] = [[]]
    for summary in map_parts(blocks, fitter.summarize):
        levels[0].append(summary)
        for number, level in enumerate(levels):
            if len(level) == _SUMMARIES_MERGED_AT_ONCE:
                if level is levels[-1]:
                    levels.append([])
                levels[number + 1].append(fitter.merge(level))
                level.clear()
    return fitter.finish(fitter.merge([summary for level in levels for summary in level]))


def _spark_time_zone() -> str:
    """Returns the zone in which Spark would read a time that has none, or UTC without Spark."""
    sql = sys.modules.get("pyspark.sql")
    session = None if sql is None else sql.SparkSession.getActiveSession()
    return "UTC" if session is None else str(session.conf.get("spark.sql.session.timeZone"))
