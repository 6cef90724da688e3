"""The file that holds a torch estimator's state. docs/saving.md describes the format."""

import copy
import io
import pickle
import zipfile
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import cloudpickle
import numpy as np
import torch
from torch import nn

from learn.data.plan import ORDER_VERSION
from learn.errors import CheckpointError
from learn.pytorch.adapters.compiled import with_plain_keys
from learn.pytorch.saving.state_dicts import PARTS, SINGLES, dumps, parts_of
from learn.state.snapshot import Snapshot, StateHandle

FORMAT_VERSION = 2
_METADATA = "orca_metadata"  # the attribute that holds it in a whole pickled module
# What a pickled array of numbers is made by, such as a scheduler's table of rates.
_ARRAYS: list[Any] = [np.ndarray, np.dtype, np.empty(0).__reduce__()[0]]
_ARRAYS += [type(np.dtype(code)) for code in "?bBhHiIlLefd"]


def to_state_dict(snapshot: Snapshot) -> dict[str, Any]:
    saved = parts_of(snapshot)
    return {"epoch": snapshot.epoch} | _only(saved, *PARTS, *SINGLES)


def weights_of(snapshot: Snapshot) -> Snapshot:
    kept = _only(parts_of(snapshot), "models", "operator", "model_changes")
    return replace(snapshot, history=(), state=StateHandle(dumps(kept)))


def weights_state(loaded: Snapshot, own: Snapshot | None, source: str) -> bytes:
    """Returns a state that has only the loaded weights. Those that it lacks come from `own`."""
    models = parts_of(loaded)["models"]
    if own is not None:
        present = parts_of(own)["models"]
        shared = [
            {key: value for key, value in saved.items() if key in state}
            for state, saved in zip(present, models, strict=False)
        ]
        if not any(shared):
            raise CheckpointError(
                f"{source} has none of this model's keys: it has {list(models[0])[:3]}, and the "
                f"model has {list(present[0])[:3]}. Rename them, or load another file."
            )
        for state, weights in zip(present, shared, strict=False):
            state.update(weights)
        models = present
    return dumps({"models": models})


def _only(saved: Mapping[str, Any], *parts: str) -> dict[str, Any]:
    return {part: saved[part] for part in parts if saved.get(part) is not None}


def to_file(snapshot: Snapshot) -> bytes:
    extra = {
        "format": FORMAT_VERSION,
        "order": ORDER_VERSION,
        "seed": snapshot.seed,
        "global_step": snapshot.global_step,
        "history": list(snapshot.history),
        "metadata": dict(snapshot.metadata),
    }
    return dumps(_plain({**to_state_dict(snapshot), "orca": extra}))


def state_to_file(snapshot: Snapshot) -> bytes | None:
    if snapshot.state is None:
        return None
    try:
        content = dumps(_plain(parts_of(snapshot)))
    except CheckpointError:
        if snapshot.global_step:
            raise
        return None  # lazy layers before their first step, which the creator makes as well
    with torch.serialization.safe_globals(_ARRAYS):
        objects = torch.serialization.get_unsafe_globals_in_checkpoint(io.BytesIO(content))
    if objects:
        raise CheckpointError(
            f"A state_dict() holds {', '.join(sorted(objects))}, which could not be read back "
            "without running code. Have it give only tensors, arrays and plain values."
        )
    return content


def state_from_file(content: bytes, path: str) -> bytes:
    with torch.serialization.safe_globals(_ARRAYS):
        return dumps(read(content, path, trusted=False))


def module_file(module: nn.Module, metadata: Mapping[str, Any]) -> bytes:
    setattr(module, _METADATA, dict(metadata))
    # cloudpickle, so that a class from a notebook or a script travels with the file.
    buffer = io.BytesIO()
    torch.save(module, buffer, pickle_module=cloudpickle)
    return buffer.getvalue()


def _plain(value: Any) -> Any:
    """NumPy values, such as a learning rate from np.logspace, would make safe loading refuse."""
    if nn.parameter.is_lazy(value):
        raise CheckpointError(
            "The model's lazy layers have no weights yet. Call fit before saving."
        )
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, dict):
        plain = copy.copy(value)  # keeps the type, and a state dict's metadata
        plain.clear()
        for key, member in value.items():
            plain[_plain(key)] = _plain(member)
        return plain
    if type(value) in (list, tuple):
        return type(value)(map(_plain, value))
    return value


def read(content: bytes, path: str, *, trusted: bool) -> Any:
    """Runs no code from the file unless `trusted`."""
    try:
        is_archive = content.startswith(b"PK")
        # torch does not check the archive's checksums, and would load changed weights.
        if is_archive and (member := zipfile.ZipFile(io.BytesIO(content)).testzip()):
            raise ValueError(f"the checksum of {member} is wrong")
        return torch.load(io.BytesIO(content), map_location="cpu", weights_only=not trusted)
    except (ImportError, AttributeError) as error:
        raise CheckpointError(f"{path} needs code that cannot be imported: {error}") from None
    except Exception as error:
        is_refusal = isinstance(error, pickle.UnpicklingError) and not trusted
        if is_refusal and content.startswith((b"PK", pickle.PROTO)):
            raise CheckpointError(
                f"{path} holds Python objects, and loading them runs code from the file. Pass "
                "trusted=True, or set OrcaContext.trust_saved_code, if you trust its source."
            ) from None
        cause = "" if is_refusal else f" ({error})"  # torch's refusal advises unsafe loading
        raise CheckpointError(
            f"{path} is damaged, or is not a file that torch.save wrote{cause}. Load another copy."
        ) from None


def from_state_dict(saved: Any, source: str, seed: int) -> Snapshot:
    """Takes ours, Orca's, a module or a module's own state dict. `seed` is for those with none."""
    if isinstance(saved, nn.Module):
        metadata = vars(saved).pop(_METADATA, {})
        saved = {"models": [saved.state_dict()], "orca": {"metadata": metadata}}
    is_mapping = isinstance(saved, Mapping) and len(saved) > 0
    if is_mapping and "models" not in saved and any(map(torch.is_tensor, saved.values())):
        saved = {"models": [saved]}
    if not (is_mapping and isinstance(saved.get("models"), list) and saved["models"]):
        found = f"the keys {list(saved)[:5]}" if is_mapping else f"a {type(saved).__name__}"
        raise CheckpointError(
            f"{source} holds {found}, not a model. It must be what save() or get_state_dict() "
            "gave, or a module's state_dict()."
        )
    saved = {**saved, "models": list(map(with_plain_keys, saved["models"]))}
    extra = saved.get("orca", {})
    if extra.get("format", 1) > FORMAT_VERSION or extra.get("order", 1) > ORDER_VERSION:
        raise CheckpointError(f"{source} was saved by a newer orca. Upgrade orca to load it.")
    return Snapshot(
        seed=extra.get("seed", seed),
        epoch=int(saved.get("epoch", 0)),
        global_step=extra.get("global_step", 0),
        history=tuple(extra.get("history", ())),
        metadata=extra.get("metadata", {}),
        state=StateHandle(
            dumps({part: saved[part] for part in PARTS if saved.get(part)} | _only(saved, *SINGLES))
        ),
    )
