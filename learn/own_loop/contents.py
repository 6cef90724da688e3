"""What a checkpoint of a user's loop holds, as bytes that no later step can change."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import cloudpickle

from learn.errors import CheckpointError
from learn.own_loop import pickling
from learn.own_loop.position import Batching, Mark
from learn.plain import Codec


@dataclass(frozen=True)
class Value:
    content: bytes = field(repr=False)
    is_plain: bool  # if not, opening it runs code

    @staticmethod
    def of(key: str, value: Any) -> Value:
        if (content := _TensorCodec().dumps(value)) is not None:
            return Value(content, is_plain=True)
        try:
            return Value(pickling.dumps(value), is_plain=False)
        except Exception as error:
            raise CheckpointError(
                f"The checkpoint's {key!r}, a {type(value).__name__}, cannot be pickled: {error}. "
                "Give its state instead, such as state_dict() or get_weights()."
            ) from None

    def open(self, key: str) -> Any:
        try:
            return (_TensorCodec() if self.is_plain else cloudpickle).loads(self.content)
        except Exception as error:
            raise CheckpointError(f"The checkpoint's {key!r} cannot be read: {error}") from error


@dataclass(frozen=True, kw_only=True)
class Contents:
    values: dict[str, Value] = field(default_factory=dict)
    files: dict[str, bytes] = field(default_factory=dict, repr=False)  # by relative POSIX path
    # Where the rows' order stood. Unset until the checkpoint is reported.
    seed: int | None = None
    epochs: dict[str, int] = field(default_factory=dict)  # to resume at, by data set
    steps: dict[str, int] = field(default_factory=dict)  # the batches read of those epochs
    calls: dict[str, int | None] = field(default_factory=dict)  # of iter_epochs, that were open
    finished_calls: dict[str, int] = field(default_factory=dict)
    finished_passes: dict[str, int] = field(default_factory=dict)
    batchings: dict[str, Batching | None] = field(default_factory=dict)
    intervals: dict[str, int | None] = field(default_factory=dict)
    ended_epochs: dict[str, int | None] = field(default_factory=dict)
    follows_set_epoch: tuple[str, ...] = ()  # the data sets whose open pass does
    at_last_batch: tuple[str, ...] = ()  # the data sets of which the loop held an epoch's last
    workers: int | None = None
    # The driver adds these. They say which run made the checkpoint, and whether it has returned.
    identity: dict[str, str] | None = None
    code: str | None = None
    finished: bool = False

    def mark(self, name: str) -> Mark:
        """Returns where the loop stood in a data set. Older files hold only some of the fields."""
        epoch, call = (
            self.epochs.get(name, 0),
            self.calls.get(name, 0 if name in self.epochs else None),
        )
        return Mark(
            epoch=epoch,
            step=self.steps.get(name, 0),
            call=call,
            finished_calls=self.finished_calls.get(name, min(epoch, 1) if call is None else call),
            finished_passes=self.finished_passes.get(name, 0),
            batching=self.batchings.get(name),
            follows_set_epoch=name in self.follows_set_epoch,
            at_last_batch=name in self.at_last_batch,
            interval=self.intervals.get(name),
            ended_epoch=self.ended_epochs.get(name),
        )

    def with_marks(self, marks: Mapping[str, Mark]) -> Contents:
        return replace(
            self,
            epochs={name: mark.epoch for name, mark in marks.items()},
            steps={name: mark.step for name, mark in marks.items()},
            calls={name: mark.call for name, mark in marks.items()},
            finished_calls={name: mark.finished_calls for name, mark in marks.items()},
            finished_passes={name: mark.finished_passes for name, mark in marks.items()},
            batchings={name: mark.batching for name, mark in marks.items()},
            intervals={name: mark.interval for name, mark in marks.items()},
            ended_epochs={name: mark.ended_epoch for name, mark in marks.items()},
            follows_set_epoch=tuple(name for name, mark in marks.items() if mark.follows_set_epoch),
            at_last_batch=tuple(name for name, mark in marks.items() if mark.at_last_batch),
        )


class _TensorCodec(Codec):
    """Loads torch only for a value that holds its tensors. TensorFlow's become NumPy arrays."""

    def pack_tensor(self, value: Any) -> Any:
        if "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor):
            return "torch", _torch_side().pack_tensor(value)
        library = type(value).__module__.partition(".")[0]
        if library in ("tensorflow", "keras", "tf_keras") and hasattr(type(value), "numpy"):
            # This worker's copy of a distributed variable: reading the whole may wait for peers.
            copies = getattr(value, "values", None)
            return "numpy", (copies[0] if isinstance(copies, tuple) else value).numpy()
        return None

    def unpack_tensor(self, packed: Any) -> Any:
        library, content = packed
        return _torch_side().unpack_tensor(content) if library == "torch" else content


def _torch_side() -> Any:
    return importlib.import_module("learn.own_loop.pytorch")
