"""What makes two calls of `run` the same run, so that one may continue the other's checkpoint."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

from learn.errors import CheckpointError, DataError
from learn.own_loop.reader import Source
from orca.learn._recovery.digest import digest

# A hash of each part of a run, under the name by which an error refers to that part.
Identity = dict[str, str]

# These keys of a config say only how long to train, so a run may be resumed with other values.
_LENGTH = re.compile(r"((n|num|max|total|train|num_train)_)?epochs|max_steps")

START_ANEW = (
    "To train from the start, leave out resume_from_checkpoint=. To start a new run from the "
    "checkpoint's state, pass its to_dict(), or the folder that its as_directory() gives."
)


def of_settings(config: Mapping[str, Any] | None, seed: int) -> Identity:
    items = ((key, value) for key, value in (config or {}).items() if not _is_length(key))
    return {"the seed": digest(seed)} | {f"config[{key!r}]": digest(value) for key, value in items}


def of_rows(sources: Sequence[Source]) -> Identity:
    """The rows' order is left out, since it matters only to an epoch that was interrupted."""
    return {f"the rows of datasets[{s.name!r}]": digest(s.survey.unordered_hash) for s in sources}


def check_resumable(saved: Identity, now: Identity) -> None:
    if changed := _changed(saved, now):
        raise CheckpointError(
            f"The checkpoint to resume from belongs to another run, which differs in {changed}. "
            f"{START_ANEW}"
        )


def check_restartable(before: Identity, now: Identity) -> None:
    """Refuses to continue on rows that came out differently when they were made again."""
    if changed := _changed(before, now):
        raise DataError(
            f"After a lost node, {changed} were made again and came out differently, so the loop "
            "cannot continue from its checkpoint. Write the DataFrame to storage and train on "
            f"what you read back, since its source or its random functions vary. {START_ANEW}"
        )


def _is_length(key: Any) -> bool:
    return _LENGTH.fullmatch(str(key).lower()) is not None


def _changed(one: Identity, other: Identity) -> str:
    return ", ".join(name for name in one | other if one.get(name) != other.get(name))
