"""Gives each runner its own copy of what Keras and TensorFlow keep in globals.

Keras numbers its names by process. A reused worker would call a metric `auc_1` where a new one
calls it `auc`, and a dtype policy would pass from one creator to the next, or to the driver.
"""

import importlib
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any
from weakref import WeakKeyDictionary

from learn.tf2.adapters.library import KERAS_2, KERAS_3
from learn.tf2.adapters.patching import replaced
from learn.tf2.data import devices


class Sandbox:
    def __init__(self, *, has_gpu: bool = True) -> None:
        self._has_gpu = has_gpu
        importlib.import_module(KERAS_3)
        self._globals: dict[tuple[str, str], Any] = {
            (f"{KERAS_3}.src.backend.common.global_state", "GLOBAL_STATE_TRACKER"): (
                SimpleNamespace()
            ),
            (f"{KERAS_2}.src.backend", "PER_GRAPH_OBJECT_NAME_UIDS"): WeakKeyDictionary(),
            (f"{KERAS_2}.src.backend", "OBSERVED_NAMES"): set(),
            (f"{KERAS_2}.src.backend", "_SEED_GENERATOR"): SimpleNamespace(),
            (f"{KERAS_2}.src.mixed_precision.policy", "_global_policy"): None,
        }

    @contextmanager
    def entered(self) -> Iterator[None]:
        """Held round whatever may create layers, metrics or weights."""
        present = [(module, name) for module, name in self._globals if module in sys.modules]
        with devices.placement(has_gpu=self._has_gpu), ExitStack() as stack:
            for module, name in present:
                stack.enter_context(
                    replaced(sys.modules[module], name, self._globals[module, name])
                )
            yield
            for module, name in present:
                self._globals[module, name] = getattr(sys.modules[module], name)
