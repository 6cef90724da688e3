"""Whether shards are rows or single examples. An image and its mask look like arrays of rows."""

from __future__ import annotations

import weakref
from enum import Enum
from functools import cached_property

from orca.data._shards.stage import Stage, collect, own_errors
from orca.data._shards.survey import Survey


class Holds(Enum):
    ROWS = "rows"
    EXAMPLES = "examples"
    UNKNOWN = "unknown"


class Contents:
    """Looks at the shards only when asked, so lazy ones stay lazy, and keeps no cache alive."""

    def __init__(self, stage: Stage, origin: Holds | Contents = Holds.UNKNOWN) -> None:
        """`origin`: what their maker says, or the contents that they were mapped from."""
        self._rdd, self._stage, self._origin = stage.rdd, weakref.ref(stage), origin

    @cached_property
    def are_records(self) -> bool:
        origin = self._origin
        if not (origin.are_records if isinstance(origin, Contents) else origin is Holds.EXAMPLES):
            return False
        stage = self._stage()
        if (survey := None if stage is None else stage.known_survey) is None:
            with own_errors():
                survey = next(Survey.of_partition(self._rdd.take(1)))
        return not (survey.are_tables or (survey.has_rows and list(survey.kinds) == ["dict"]))

    @cached_property
    def are_known_rows(self) -> bool:
        origin = self._origin
        if origin is Holds.ROWS or self._survey.are_tables:
            return True
        if not isinstance(origin, Contents) or not self._survey.has_rows:
            return False
        if not origin.are_known_rows:
            return False
        # A function may also turn rows, such as paths, into an example or a list of them.
        own, before = self._survey, origin._survey
        is_same_form = bool(own.widths) and (own.kinds, own.widths) == (before.kinds, before.widths)
        return is_same_form or own.lengths == before.lengths

    def has_rows(self, survey: Survey) -> bool:
        """Whether these shards, so surveyed, may be cut and joined."""
        if not (survey.kinds and survey.has_rows):
            return False
        return self.are_known_rows if survey.widths else not self.are_records

    def kept(self, survey: Survey) -> Holds:
        """What they hold once they are rearranged."""
        if self.are_records:
            return Holds.EXAMPLES
        are_rows = survey.has_rows and (survey.are_tables or self.are_known_rows)
        return Holds.ROWS if are_rows else Holds.UNKNOWN

    def settle(self) -> None:
        """For computed shards: answers now, and lets go of their ancestors."""
        self._origin = self.kept(self._survey)

    @cached_property
    def _survey(self) -> Survey:
        if (stage := self._stage()) is not None:
            return stage.survey()
        return Survey.of_all(collect(self._rdd.mapPartitions(Survey.of_partition)))
