"""Saves and restores the attributes that callbacks change during a call of fit.

Callbacks have no `state_dict`, so their attributes are searched, down to a few levels. Each value
that is found becomes one entry of the worker state. The entry's key is a JSON list of its kind
("value", or "state" for an object that is restored in place), the callback's name, and the path
from the callback to the value. In a path, a string is an attribute and `[key]` is an item.
"""

import json
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import reduce
from typing import Any, Literal

from learn.errors import CheckpointError
from learn.plain import Codec
from learn.state.snapshot import EncodedWorkerState

# The two kinds of hook that run again after a restart: those that begin a call, and an epoch.
Hook = Literal["call", "epoch"]

# Checkpoints store these keys.
_ENTRY_PREFIX = "callback "
_SET_BY_HOOKS_KEY = "set by hooks"
_MADE_BY_EPOCH_HOOK_KEY = "made by the epoch hook"

_MAX_DEPTH = 4
_MAX_CONTAINER_LENGTH = 1000
# Objects of these packages are not searched. They hold threads, files and graphs, which the hooks
# that begin a call create again.
_OPAQUE_PACKAGES = (
    *("builtins", "logging", "threading", "multiprocessing", "concurrent", "tempfile", "csv"),
    *("_io", "tqdm", "learn", "torch", "tensorflow", "tensorboard", "keras", "tf_keras", "horovod"),
)


class CallbackState:
    """Tracks which attributes of one call's callbacks change, and saves and restores only those.

    An attribute that never changed is left out, so that it keeps the value that a resumed program
    gives it.
    """

    def __init__(
        self,
        owners: Mapping[str, Any],
        codec: Codec,
        saved_elsewhere: Callable[[], Iterable[Any]],
        shared: dict[Any, Any] | None = None,
    ) -> None:
        """Records the attributes as they are before any hook has run.

        Args:
            owners: The callbacks, by names that are the same in every process.
            saved_elsewhere: Returns the objects that the snapshot already holds, such as the model.
            shared: The dict behind `runner.put`. All of its entries are saved.
        """
        self._owners = dict(owners)
        self._codec = codec
        self._saved_elsewhere = saved_elsewhere
        # The objects and containers that the last search passed through, by their paths in JSON.
        self._objects: dict[str, Any] = {}
        self._checksums = {key: zlib.crc32(content) for key, content in self._entries().items()}
        if shared is not None:  # added after the checksums, so that every entry counts as changed
            self._owners["runner.put"] = shared
        self._changed_keys: set[str] = set()
        # The changed entries that a hook has set, and that nothing else has changed since.
        self._set_by_hook: dict[str, Hook] = {}
        # The paths at which the last epoch's hook created an object: in this process, and according
        # to the restored snapshot. None means unknown, as in a checkpoint of format 1.
        self._made_by_epoch_hook: list[str] | None = []
        self._saved_made_by_epoch_hook: list[str] | None = []
        self._missing_paths: list[list[Any]] = []  # of the objects that `restore` did not find

    def capture(self) -> EncodedWorkerState:
        """Returns the entries that have changed since the call began."""
        entries = self._find_changes(hook=None)
        changed = {key: content for key, content in entries.items() if key in self._changed_keys}
        return changed | {
            _SET_BY_HOOKS_KEY: json.dumps(self._set_by_hook).encode(),
            _MADE_BY_EPOCH_HOOK_KEY: json.dumps(self._made_by_epoch_hook).encode(),
        }

    def record_hook(self, hook: Hook) -> None:
        """Attributes the latest changes to a hook that has just run."""
        before = self._objects
        self._find_changes(hook)
        if hook == "epoch":
            self._made_by_epoch_hook = [
                path for path, value in self._objects.items() if before.get(path) is not value
            ]

    def restore(self, saved: EncodedWorkerState, *, keep_from: Iterable[Hook] = ()) -> None:
        """Puts the saved values back into the callbacks.

        Args:
            keep_from: Hooks that have just run again. A value that only they set keeps its new
                content, because it may depend on the rank or on the number of workers.
        """
        present = self._entries()
        self._missing_paths = []
        self._set_by_hook = json.loads(saved[_SET_BY_HOOKS_KEY])
        self._made_by_epoch_hook = json.loads(saved.get(_MADE_BY_EPOCH_HOOK_KEY, b"null"))
        self._saved_made_by_epoch_hook = self._made_by_epoch_hook
        for key in (key for key in saved if key.startswith(_ENTRY_PREFIX)):
            kind, owner, *path = json.loads(key.removeprefix(_ENTRY_PREFIX))
            keeps_new_value = self._set_by_hook.get(key) in keep_from and key in present
            self._changed_keys.add(key)
            self._checksums[key] = zlib.crc32((present if keeps_new_value else saved)[key])
            # An equal value is not replaced either, since it may be a view of the model.
            if owner in self._owners and not keeps_new_value and present.get(key) != saved[key]:
                self._assign(kind, owner, path, self._codec.loads(saved[key]))

    def raise_if_incomplete(self, *, epoch_has_begun: bool = False) -> None:
        """Raises if `restore` had state for an object that the callbacks have not created.

        Args:
            epoch_has_begun: The hook that begins an epoch has run since `restore`. An object that
                it created in the last epoch, and has created again now, needs no earlier state.
        """
        missing, self._missing_paths = self._missing_paths, []
        made = self._saved_made_by_epoch_hook
        for owner, *path in missing:
            is_made_each_epoch = made is None or json.dumps([owner, *path]) in made
            if not (epoch_has_begun and is_made_each_epoch and self._exists(owner, path)):
                steps = (f".{step}" if isinstance(step, str) else repr(step) for step in path)
                raise CheckpointError(
                    f"Training cannot be resumed without {owner.partition(' ')[0]}"
                    f"{''.join(steps)}, an object that was made during training. Have the "
                    "callback make it when training begins, or keep plain values in its place, "
                    "such as a state_dict()."
                )

    def raise_if_needed_by(self, hook: str) -> None:
        """Like `raise_if_incomplete`, for the end of a fit, when only one hook is left to run.

        A callback that inherits that hook from a library cannot need the missing object any more.
        """

        def has_own_hook(owner: str) -> bool:
            method = getattr(self._owners[owner], hook, None)
            return method is None or method.__module__.partition(".")[0] not in _OPAQUE_PACKAGES

        self._missing_paths = [path for path in self._missing_paths if has_own_hook(path[0])]
        self.raise_if_incomplete()

    def _find_changes(self, hook: Hook | None) -> EncodedWorkerState:
        """Marks the entries that differ from the last search as changed, and returns all."""
        entries = self._entries()
        for key, content in entries.items():
            if self._checksums.get(key) != (checksum := zlib.crc32(content)):
                self._checksums[key] = checksum
                self._changed_keys.add(key)
                self._set_by_hook.pop(key, None)
                if hook is not None:
                    self._set_by_hook[key] = hook
        return entries

    def _assign(self, kind: str, owner: str, path: list[Any], value: Any) -> None:
        target_path = path if kind == "state" else path[:-1]
        try:
            target = reduce(_follow, target_path, self._owners[owner])
            if kind == "state":
                self._codec.set_state(target, value)
            elif isinstance(path[-1], str):
                vars(target)[path[-1]] = value
            else:
                target[path[-1][0]] = value
        except (AttributeError, LookupError, TypeError):
            self._missing_paths.append([owner, *target_path])

    def _exists(self, owner: str, path: list[Any]) -> bool:
        try:
            return reduce(_follow, path, self._owners[owner]) is not None
        except (AttributeError, LookupError, TypeError):
            return False

    def _entries(self) -> EncodedWorkerState:
        """Searches all callbacks, and returns every value that can be encoded."""
        # The list keeps these objects alive, so that no other object can get one of their ids.
        skipped = [*self._saved_elsewhere(), *self._owners.values()]
        seen = set(map(id, skipped))
        self._objects = {}
        return {
            _ENTRY_PREFIX + json.dumps(key): content
            for name, owner in self._owners.items()
            for key, content in self._search([name], owner, seen)
        }

    def _search(self, path: list[Any], parent: Any, seen: set[int]) -> Iterator[tuple[Any, bytes]]:
        for step, value in _members(parent):
            if id(value) in seen:
                continue
            if (state := self._encoded_state(value)) is not None:
                self._objects[json.dumps([*path, step])] = value
                yield ["state", *path, step], state
            elif (content := self._codec.dumps(value)) is not None:
                yield ["value", *path, step], content
            elif len(path) < _MAX_DEPTH and is_traversable(value):
                seen.add(id(value))
                self._objects[json.dumps([*path, step])] = value
                yield from self._search([*path, step], value, seen)

    def _encoded_state(self, value: Any) -> bytes | None:
        """Returns the state of an object that can be restored in place, and otherwise None."""
        try:
            state = self._codec.state_of(value)
        except Exception:  # The object has no state yet, which is no reason to stop training.
            return None
        if type(state) is dict:  # A scheduler's state may hold objects that cannot be encoded.
            return self._codec.dumps_entries(state)
        return None if state is None else self._codec.dumps(state)


def is_traversable(value: Any) -> bool:
    """Returns whether a value is a short container, or an instance of one of the user's classes."""
    if isinstance(value, dict | list | tuple):
        return len(value) <= _MAX_CONTAINER_LENGTH
    package = str(type(value).__module__).partition(".")[0]
    is_instance = not isinstance(value, type) and hasattr(value, "__dict__")
    return is_instance and package not in _OPAQUE_PACKAGES


def _members(parent: Any) -> list[tuple[Any, Any]]:
    """Returns an object's items or attributes, each with the path step that leads to it."""
    if isinstance(parent, dict):
        return [([key], value) for key, value in parent.items() if type(key) in (str, int)]
    if isinstance(parent, list | tuple):
        return [([index], value) for index, value in enumerate(parent)]
    return list(vars(parent).items())


def _follow(parent: Any, step: Any) -> Any:
    return getattr(parent, step) if isinstance(step, str) else parent[step[0]]
