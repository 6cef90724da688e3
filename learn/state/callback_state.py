"""What callbacks have stored in their attributes since a call began."""

import json
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import reduce
from typing import Any, Literal

from learn.errors import CheckpointError
from learn.plain import Codec
from learn.state.snapshot import EncodedWorkerState

Hook = Literal["call", "epoch"]  # what it begins

_PREFIX = "callback "
_SET_BY = "set by hooks"
_REMADE = "made by the epoch hook"
_DEPTH = 4
_LONGEST_LIST = 1000
# Their objects hold threads, files and graphs, which the hooks that begin a call make anew.
_NOT_LOOKED_INTO = (
    *("builtins", "logging", "threading", "multiprocessing", "concurrent", "tempfile", "csv"),
    *("_io", "tqdm", "learn", "torch", "tensorflow", "tensorboard", "keras", "tf_keras", "horovod"),
)


class CallbackState:
    """Leaves out what has never changed, so that a resumed program's own settings count.

    A note's key holds whether it is a value or an object's state, its owner, and the path to it:
    an attribute's name, or an item's key in a list of its own.
    """

    def __init__(
        self,
        owners: Mapping[str, Any],
        codec: Codec,
        saved_elsewhere: Callable[[], Iterable[Any]],
        shared: dict[Any, Any] | None = None,
    ) -> None:
        """`shared` is a dict that callbacks share, of which all is kept."""
        self._owners, self._codec, self._saved_elsewhere = dict(owners), codec, saved_elsewhere
        self._objects: dict[str, Any] = {}  # that hold the values, by their paths in JSON
        self._remade: list[str] | None = []  # the paths at which the last epoch's hook made one
        self._digests = {key: zlib.crc32(content) for key, content in self._all().items()}
        self._owners |= {} if shared is None else {"runner.put": shared}
        self._changed: set[str] = set()
        self._set_by: dict[str, Hook] = {}  # of those, what nothing else has changed since
        self._missed: list[list[Any]] = []  # the paths of objects that restore did not find
        self._expected: list[str] | None = []  # what _remade was when the snapshot was taken

    def capture(self) -> EncodedWorkerState:
        notes = {key: content for key, content in self._look(None).items() if key in self._changed}
        extras = {_SET_BY: self._set_by, _REMADE: self._remade}
        return notes | {key: json.dumps(value).encode() for key, value in extras.items()}

    def notice(self, hook: Hook) -> None:
        """After a hook that runs again on resuming."""
        before = self._objects
        self._look(hook)
        if hook == "epoch":
            self._remade = [path for path, x in self._objects.items() if before.get(path) is not x]

    def _look(self, hook: Hook | None) -> EncodedWorkerState:
        found = self._all()
        for key, content in found.items():
            if self._digests.get(key) != (digest := zlib.crc32(content)):
                self._digests[key] = digest
                self._changed.add(key)
                self._set_by.pop(key, None)
                self._set_by |= {key: hook} if hook else {}
        return found

    def restore(self, notes: EncodedWorkerState, *, fresh: Iterable[Hook] = ()) -> None:
        """What the `fresh` hooks have just set stands: it may depend on the rank or the size."""
        present, self._set_by = self._all(), json.loads(notes[_SET_BY])
        # A checkpoint of format 1 does not say which objects the hook made.
        self._missed, self._remade = [], json.loads(notes.get(_REMADE, b"null"))
        self._expected = self._remade
        for key in (key for key in notes if key.startswith(_PREFIX)):
            kind, owner, *path = json.loads(key.removeprefix(_PREFIX))
            stands = self._set_by.get(key) in fresh and key in present
            self._changed.add(key)
            self._digests[key] = zlib.crc32((present if stands else notes)[key])
            # An equal value stays too, since it may be a view of the model.
            if owner in self._owners and not stands and present.get(key) != notes[key]:
                self._put(kind, owner, path, self._codec.loads(notes[key]))

    def _put(self, kind: str, owner: str, path: list[Any], value: Any) -> None:
        within = path if kind == "state" else path[:-1]
        try:
            target = reduce(_step, within, self._owners[owner])
            if kind == "state":
                self._codec.set_state(target, value)
            elif isinstance(path[-1], str):
                vars(target)[path[-1]] = value
            else:
                target[path[-1][0]] = value
        except (AttributeError, LookupError, TypeError):
            self._missed.append([owner, *within])

    def refuse_missed(self, *, epoch_has_begun: bool = False) -> None:
        """Raises if `restore` had state for an object that the callbacks had not made.

        Args:
            epoch_has_begun: The hook that begins an epoch has run since `restore`. An object that
                it made in the last epoch, and has made again now, needs no earlier state.
        """
        missed, self._missed = self._missed, []
        for owner, *path in missed:
            key = json.dumps([owner, *path])
            was_remade = self._expected is None or key in self._expected
            if not (epoch_has_begun and was_remade and self._exists(owner, path)):
                steps = (f".{step}" if isinstance(step, str) else repr(step) for step in path)
                raise CheckpointError(
                    f"Training cannot be resumed without {owner.partition(' ')[0]}"
                    f"{''.join(steps)}, an object that was made during training. Have the "
                    "callback make it when training begins, or keep plain values in its place, "
                    "such as a state_dict()."
                )

    def refuse_missed_before(self, hook: str) -> None:
        """Like `refuse_missed`, for the end of a fit, when only this hook is left to run."""

        def still_runs(owner: str) -> bool:
            method = getattr(self._owners[owner], hook, None)
            return method is None or method.__module__.partition(".")[0] not in _NOT_LOOKED_INTO

        self._missed = [path for path in self._missed if still_runs(path[0])]
        self.refuse_missed()

    def _exists(self, owner: str, path: list[Any]) -> bool:
        try:
            return reduce(_step, path, self._owners[owner]) is not None
        except (AttributeError, LookupError, TypeError):
            return False

    def _all(self) -> EncodedWorkerState:
        known = [*self._saved_elsewhere(), *self._owners.values()]  # alive, so that ids are theirs
        seen, found, self._objects = set(map(id, known)), {}, {}
        for name, owner in self._owners.items():
            for key, content in self._within([name], owner, seen):
                found[_PREFIX + json.dumps(key)] = content
        return found

    def _within(self, path: list[Any], thing: Any, seen: set[int]) -> Iterator[tuple[Any, bytes]]:
        for step, value in _members(thing):
            if id(value) in seen:
                continue
            if (state := self._state_of(value)) is not None:
                self._objects[json.dumps([*path, step])] = value
                yield ["state", *path, step], state
            elif (content := self._codec.dumps(value)) is not None:
                yield ["value", *path, step], content
            elif len(path) < _DEPTH and is_looked_into(value):
                seen.add(id(value))
                self._objects[json.dumps([*path, step])] = value
                yield from self._within([*path, step], value, seen)

    def _state_of(self, value: Any) -> bytes | None:
        try:
            state = self._codec.state_of(value)
        except Exception:  # it has none yet, which is no reason to stop training
            return None
        if type(state) is dict:  # a scheduler's may hold its settings as objects
            return self._codec.dumps_entries(state)
        return None if state is None else self._codec.dumps(state)


def _members(thing: Any) -> list[tuple[Any, Any]]:
    if isinstance(thing, dict):
        return [([key], value) for key, value in thing.items() if type(key) in (str, int)]
    if isinstance(thing, list | tuple):
        return [([place], value) for place, value in enumerate(thing)]
    return list(vars(thing).items())


def _step(thing: Any, step: Any) -> Any:
    return getattr(thing, step) if isinstance(step, str) else thing[step[0]]


def is_looked_into(value: Any) -> bool:
    """Whether a value is a short container, or an object of a class of the user's own."""
    if isinstance(value, dict | list | tuple):
        return len(value) <= _LONGEST_LIST
    package = str(type(value).__module__).partition(".")[0]
    is_object = not isinstance(value, type) and hasattr(value, "__dict__")
    return is_object and package not in _NOT_LOOKED_INTO
