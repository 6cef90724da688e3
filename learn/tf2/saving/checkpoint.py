"""A Keras runner's state as bytes: JSON and NumPy arrays in a zip, which runs no code when read.

docs/saving.md describes the format.
"""

import io
import json
import pickle
import warnings
import zipfile
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from learn.data.plan import ORDER_VERSION
from learn.errors import CheckpointError
from learn.state.snapshot import Snapshot, StateHandle
from learn.tf2.saving import containers
from learn.tf2.saving.model_state import State
from learn.tf2.saving.optimizers import OptimizerState

FORMAT_VERSION = 2
_INDEX = "orca-keras.json"


def pack(state: State, **progress: Any) -> bytes:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:

        def stored(folder: str, arrays: list[np.ndarray]) -> list[str]:
            names = [f"{folder}/{number}.npy" for number in range(len(arrays))]
            for name, array in zip(names, arrays, strict=True):
                # NumPy's format has no bfloat16, which float32 holds exactly.
                plain = array.astype(np.float32) if array.dtype.name == "bfloat16" else array
                with archive.open(name, "w", force_zip64=True) as member:
                    np.save(member, plain, allow_pickle=False)
            return names

        index = {
            "format": FORMAT_VERSION,
            **progress,
            "weights": stored("weights", state.weights),
            "optimizers": [
                vars(optimizer) | {"values": stored(f"optimizers/{number}", optimizer.values)}
                for number, optimizer in enumerate(state.optimizers)
            ],
            "vocabularies": state.vocabularies,
            "builds": state.builds,
            "origin": state.origin,
            "attributes": state.attributes,
            "settings": state.settings,
        }
        archive.writestr(_INDEX, json.dumps(index))
    return buffer.getvalue()


def state_of(snapshot: Snapshot) -> State:
    return State() if snapshot.state is None else _unpack(snapshot.state.read())[0]


def weights_of(snapshot: Snapshot) -> Snapshot:
    return replace(
        snapshot,
        history=(),
        state=StateHandle(pack(replace(state_of(snapshot), optimizers=[], origin={}, settings={}))),
    )


def with_optimizers_of(other: Snapshot, snapshot: Snapshot) -> Snapshot:
    theirs = state_of(other)
    state = replace(state_of(snapshot), optimizers=theirs.optimizers, settings=theirs.settings)
    return replace(snapshot, state=StateHandle(pack(state)))


def record(snapshot: Snapshot) -> bytes:
    """What goes into a file of Keras's own, beside its weights.

    Keras keeps no epoch or seed, and the optimizer's state only in some formats, for some models.
    """
    return to_file(
        replace(snapshot, state=StateHandle(pack(replace(state_of(snapshot), weights=[]))))
    )


def continued(recorded: Snapshot, loaded: Snapshot, path: str, ignored: Sequence[str]) -> Snapshot:
    """The loaded weights with a record's progress, and its optimizers if ours began as those."""
    saved, own = state_of(recorded), state_of(loaded)
    others = [k for k, value in saved.origin.items() if k not in ignored and value != own.origin[k]]
    if not others:
        state = replace(
            own, optimizers=saved.optimizers, origin=saved.origin, settings=saved.settings
        )
        return replace(recorded, state=StateHandle(pack(state)))
    warnings.warn(
        f"{path} was trained with other settings than this creator's ({', '.join(others)}), so "
        "only its weights were loaded, and the optimizer starts afresh.",
        stacklevel=3,
    )
    return replace(weights_of(loaded), metadata=recorded.metadata)


def to_file(snapshot: Snapshot) -> bytes:
    return pack(
        state_of(snapshot),
        order=ORDER_VERSION,
        seed=snapshot.seed,
        epoch=snapshot.epoch,
        global_step=snapshot.global_step,
        history=snapshot.history,
        metadata=dict(snapshot.metadata),
    )


def is_checkpoint(content: bytes) -> bool:
    """Returns whether the bytes are a file that `to_file` wrote."""
    file = io.BytesIO(content)
    # An HDF5 file that holds a record near its end would pass for a zip.
    is_zip = containers.is_zip(content) and zipfile.is_zipfile(file)
    return is_zip and zipfile.Path(file, _INDEX).exists()


def from_file(content: bytes, path: str, seed: int, *, trusted: bool) -> Snapshot:
    """Runs no code from the file unless `trusted`. `seed` is for a file that has none."""
    is_pickle = content.startswith(pickle.PROTO)
    if is_pickle and not trusted:
        raise CheckpointError(
            f"{path} holds Python objects, and loading them runs code from the file. Pass "
            "trusted=True if you trust its source."
        )
    try:
        if is_pickle:  # BigDL Orca's checkpoint
            weights = [np.asarray(weight) for weight in pickle.loads(content)["weights"]]
            return Snapshot(seed=seed, state=StateHandle(pack(State(weights=weights))))
        state, index = _unpack(content, path)
        return Snapshot(
            seed=int(index["seed"]),
            epoch=int(index["epoch"]),
            global_step=int(index["global_step"]),
            history=tuple(index["history"]),
            metadata=index.get("metadata", {}),
            state=StateHandle(pack(state)),
        )
    except CheckpointError:
        raise
    except Exception as error:
        raise CheckpointError(
            f"{path} is damaged, or is not a file that save_checkpoint wrote ({error}). Load "
            "another copy. For a file of Keras's own, use load or load_weights."
        ) from None


def _unpack(content: bytes, path: str = "") -> tuple[State, dict[str, Any]]:
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        index = json.loads(archive.read(_INDEX))
        if index["format"] > FORMAT_VERSION or index.get("order", 1) > ORDER_VERSION:
            raise CheckpointError(f"{path} was saved by a newer orca. Upgrade orca to load it.")

        def arrays(names: list[str]) -> list[np.ndarray]:
            return [np.load(io.BytesIO(archive.read(name)), allow_pickle=False) for name in names]

        state = State(
            weights=arrays(index["weights"]),
            optimizers=[
                OptimizerState(**saved | {"values": arrays(saved["values"])})
                for saved in index["optimizers"]
            ],
            vocabularies=index["vocabularies"],
            builds=index["builds"],
            origin=index.get("origin", {}),
            attributes=index.get("attributes", {}),
            settings=index.get("settings", {}),
        )
    return state, index
