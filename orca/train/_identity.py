"""What makes two calls of `run` the same run, so that one may continue the other's checkpoint."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from learn.errors import CheckpointError, DataError
from learn.own_loop.reader import Source
from orca.learn._recovery.digest import digest
from orca.learn._recovery.identity import changed_parts, config_settings

# A hash of each part of a run, under the name by which an error refers to that part.
Identity = dict[str, str]

START_ANEW = (
    "To train from the start, leave out resume_from_checkpoint=. To start a new run from the "
    "checkpoint's state, pass its to_dict(), or the folder that its as_directory() gives."
)


def of_settings(config: Mapping[str, Any] | None, seed: int) -> Identity:
    settings = {"the seed": seed} | config_settings(config or {})
    return {name: digest(value) for name, value in settings.items()}


def of_rows(sources: Sequence[Source]) -> Identity:
    """The rows' order is left out, since it matters only to an epoch that was interrupted."""
    return {f"the rows of datasets[{s.name!r}]": digest(s.survey.unordered_hash) for s in sources}


def check_resumable(saved: Identity, now: Identity) -> None:
    if changed := ", ".join(changed_parts(saved, now)):
        raise CheckpointError(
            f"The checkpoint to resume from belongs to another run, which differs in {changed}. "
            f"{START_ANEW}"
        )


def check_restartable(before: Identity, now: Identity) -> None:
    """Refuses to continue on rows that came out differently when they were made again."""
    if changed := ", ".join(changed_parts(before, now)):
        raise DataError(
            f"After a lost node, {changed} were made again and came out differently, so the loop "
            "cannot continue from its checkpoint. Write the DataFrame to storage and train on "
            f"what you read back, since its source or its random functions vary. {START_ANEW}"
        )
