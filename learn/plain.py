"""Pickles plain values in a way that is safe to load from an untrusted file.

Plain values are the built-in containers, numbers, text, NumPy arrays and a framework's tensors.
Loading refuses every other class and function, so it runs no code from the file.

Saved files refer to `learn.plain.unpack_array`, `unpack_scalar` and `unpack_tensor` by name. This
module must therefore stay at this path, and those functions must keep their names.
"""

import collections
import io
import pickle
import random
from typing import Any

import numpy as np

from learn.metric_names import Results

_PLAIN_TYPES = (
    *(collections.OrderedDict, collections.Counter, collections.defaultdict, collections.deque),
    *(list, dict, set, int, float, complex),
)


class Codec:
    """Encodes plain values. A framework subclasses it to add its tensors and stateful objects."""

    def dumps(self, value: Any) -> bytes | None:
        """Returns the encoded value, or None if any part of it is not plain."""
        buffer = io.BytesIO()
        try:
            _Pickler(buffer, self).dump(value)
        except (pickle.PicklingError, ValueError, TypeError, RuntimeError):
            return None
        return buffer.getvalue()

    def dumps_entries(self, entries: dict[Any, Any]) -> bytes:
        """Encodes a dict without those of its entries that are not plain."""
        if (whole := self.dumps(entries)) is not None:
            return whole
        return self.dumps_entries({k: v for k, v in entries.items() if self.dumps((k, v))})

    def loads(self, content: bytes) -> Any:
        return _Unpickler(io.BytesIO(content), self).load()

    def pack_tensor(self, value: Any) -> Any:
        """Returns a tensor as a plain value, or None if the value is not a tensor."""
        return None

    def unpack_tensor(self, packed: Any) -> Any:
        """Returns the tensor that `pack_tensor` has packed."""
        raise NotImplementedError

    def state_of(self, thing: Any) -> Any:
        """Returns the state of a random generator or of an object with a state dict, else None."""
        if isinstance(thing, np.random.Generator):
            return thing.bit_generator.state
        if isinstance(thing, np.random.RandomState):
            return thing.get_state()
        if isinstance(thing, random.Random):
            return thing.getstate()
        has_both = hasattr(type(thing), "state_dict") and hasattr(type(thing), "load_state_dict")
        return thing.state_dict() if has_both else None

    def set_state(self, thing: Any, state: Any) -> None:
        """Restores, in place, a state that `state_of` returned."""
        if isinstance(thing, np.random.Generator):
            thing.bit_generator.state = state
        elif isinstance(thing, np.random.RandomState):
            thing.set_state(state)
        elif isinstance(thing, random.Random):
            thing.setstate(state)
        else:
            thing.load_state_dict(state)


def pack_array(array: Any) -> bytes:
    buffer = io.BytesIO()
    np.save(buffer, array, allow_pickle=False)
    return buffer.getvalue()


def unpack_array(content: bytes) -> np.ndarray:
    return np.load(io.BytesIO(content), allow_pickle=False)


def unpack_scalar(content: bytes) -> Any:
    return unpack_array(content)[()]


def unpack_tensor(packed: Any) -> Any:
    """A placeholder that pickles refer to. Loading calls the codec's `unpack_tensor` instead."""
    raise NotImplementedError


_ALLOWED_GLOBALS = (*_PLAIN_TYPES, unpack_array, unpack_scalar, unpack_tensor)


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, codec: Codec) -> None:
        super().__init__(file, 5)
        self._codec = codec
        self.fast = True  # Without the memo, equal values always give equal bytes.

    def reducer_override(self, value: Any) -> Any:
        if type(value) is np.ndarray:
            return unpack_array, (pack_array(value),)
        if isinstance(value, np.generic):
            return unpack_scalar, (pack_array(value),)
        if (packed := self._codec.pack_tensor(value)) is not None:
            return unpack_tensor, (packed,)
        if isinstance(value, Results):  # A callback may keep `runner.epoch_stats`.
            return value.__reduce__()
        if type(value) in _PLAIN_TYPES or any(value is allowed for allowed in _ALLOWED_GLOBALS):
            return NotImplemented
        raise pickle.PicklingError("not plain")


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, codec: Codec) -> None:
        super().__init__(file)
        self._codec = codec

    def find_class(self, module: str, name: str) -> Any:
        for allowed in _ALLOWED_GLOBALS:
            if (allowed.__module__, allowed.__name__) == (module, name):
                return self._codec.unpack_tensor if allowed is unpack_tensor else allowed
        raise pickle.UnpicklingError(f"{module}.{name} is not a plain type")
