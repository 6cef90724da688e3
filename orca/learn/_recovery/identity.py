"""Decides whether two calls of fit train the same job, so that one may continue the other."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from learn.data.preprocessor import FittedPreprocessor
from learn.preprocessing import saving as preprocessors
from orca.learn._recovery.digest import digest

_START_KEY = "the weights that were loaded or trained first"
# These keys of a config say only how long to train, so a run may be resumed with other values.
_LENGTH_KEY = re.compile(r"((n|num|max|total|train|num_train)_)?epochs|max_steps", re.IGNORECASE)


@dataclass(frozen=True)
class RunIdentity:
    """Holds a hash of each part of a run, under the name by which the log refers to that part.

    It holds no value itself, because a config may contain secrets. Checkpoints store these names
    and hashes, so changing either makes every saved run look like another job.
    """

    # If one of these differs, the call is another job.
    settings: Mapping[str, str]
    # If one of these differs, a finished run is out of date. An unfinished one still continues,
    # because the change may be the fix for what stopped it.
    code: Mapping[str, str]

    @staticmethod
    def of(settings: Mapping[str, Any], code: Mapping[str, Any], start: str | None) -> RunIdentity:
        """Hashes the parts. `start` is a hash of the first weights, or None for a new model."""
        hashed = {name: digest(value) for name, value in settings.items()}
        return RunIdentity(
            hashed | {_START_KEY: start or ""},
            {name: digest(value) for name, value in code.items()},
        )

    @property
    def key(self) -> str:
        """The hash of the settings, which is part of each checkpoint's name."""
        return digest(self.settings)

    def with_start_of(self, other: RunIdentity) -> RunIdentity:
        """Returns this identity as if the run had started from the other one's weights."""
        return replace(self, settings={**self.settings, _START_KEY: other.settings[_START_KEY]})

    def changed_settings(self, other: RunIdentity) -> list[str]:
        return changed_parts(self.settings, other.settings)

    def changed_code(self, other: RunIdentity) -> list[str]:
        return changed_parts(self.code, other.code)


@dataclass(frozen=True)
class Run:
    """One job's training, over all the calls and processes that continue it."""

    id: str  # tells apart two runs with the same identity
    identity: RunIdentity
    # What the run's preprocessor has learnt. A function learns nothing, and is not kept here.
    preprocessor: FittedPreprocessor | None = None

    @cached_property
    def preprocessor_hash(self) -> str | None:
        return None if self.preprocessor is None else preprocessor_hash(self.preprocessor)


def preprocessor_hash(preprocessor: FittedPreprocessor) -> str:
    """Returns a hash of what a preprocessor has learnt, or of its code if it is a function."""
    function = preprocessor.function
    return preprocessors.digest(preprocessor) if function is None else digest(function)


def config_settings(config: Mapping[Any, Any]) -> dict[str, Any]:
    """Returns the entries of a config that are part of a run's identity, by name."""
    return {
        f"config[{k!r}]": value for k, value in config.items() if not _LENGTH_KEY.fullmatch(str(k))
    }


def changed_parts(own: Mapping[str, str], other: Mapping[str, str]) -> list[str]:
    """Returns the names whose hashes differ, or that only one side has."""
    return [name for name in {**own, **other} if own.get(name) != other.get(name)]
