"""Everything that training has made. Workers are a disposable cache of it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

# What one worker holds besides the model, by name, each encoded by a learn.plain.Codec.
EncodedWorkerState = dict[str, bytes]


@dataclass(frozen=True, kw_only=True, eq=False)
class FitPosition:
    """Where a call of fit stands."""

    first_epoch: int  # the snapshot's counters when the call began
    first_step: int
    step: int = 0  # steps finished in the current epoch
    stopped: bool = False  # a callback has asked to end the call
    finished: bool = False
    fits_any_size: bool = True  # False where each worker reads batches of its own
    # For each epoch that the call has finished, each worker's statistics.
    results: tuple[tuple[bytes, ...], ...] = field(default=(), repr=False)
    # Rank 0's notes, then what each other rank has in their place. None: it has no such note.
    notes: tuple[Mapping[str, bytes | None], ...] = field(default=({},), repr=False)

    @property
    def workers(self) -> int:
        return len(self.notes)

    def notes_of(self, rank: int) -> EncodedWorkerState:
        merged = {**self.notes[0], **self.notes[rank]}
        return {key: content for key, content in merged.items() if content is not None}


@dataclass(frozen=True, kw_only=True, eq=False)
class Snapshot:
    """Between epochs it needs no random state: each is seeded from the seed, its number and the
    rank. That is what lets a snapshot continue on any number of workers.
    """

    seed: int
    epoch: int = 0  # finished epochs
    global_step: int = 0  # finished steps
    history: tuple[dict[str, Any], ...] = ()
    # Models, optimizers and schedulers, in the framework's form. None: as the creators make them.
    state: bytes | None = field(default=None, repr=False)
    position: FitPosition | None = None  # if a call of fit can be taken up again from here
    # What the driver knows about the last fit, such as its columns. It holds only JSON's types.
    metadata: Mapping[str, Any] = field(default_factory=dict)
