"""Keeps a runner's model apart from the other models and the user's code in the same process."""

import importlib
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from types import SimpleNamespace
from typing import Any
from weakref import WeakKeyDictionary

import tensorflow as tf

from learn.tf2.adapters.library import KERAS_2, KERAS_3
from learn.tf2.adapters.patching import patch_attribute


class KerasGlobals:
    """One runner's own copy of the global state of both Keras libraries.

    Keras numbers default names by process, so a reused worker would call a metric `auc_1` where a
    new one calls it `auc`. A dtype policy would likewise pass from one creator to the next, or to
    the user's code on the driver.
    """

    def __init__(self, *, has_gpu: bool = True) -> None:
        self._has_gpu = has_gpu
        importlib.import_module(KERAS_3)
        self._values: dict[tuple[str, str], Any] = {  # by the module and the variable's name
            (f"{KERAS_3}.src.backend.common.global_state", "GLOBAL_STATE_TRACKER"): (
                SimpleNamespace()
            ),
            (f"{KERAS_2}.src.backend", "PER_GRAPH_OBJECT_NAME_UIDS"): WeakKeyDictionary(),
            (f"{KERAS_2}.src.backend", "OBSERVED_NAMES"): set(),
            (f"{KERAS_2}.src.backend", "_SEED_GENERATOR"): SimpleNamespace(),
            (f"{KERAS_2}.src.mixed_precision.policy", "_global_policy"): None,
        }

    @contextmanager
    def scope(self) -> Iterator[None]:
        """Installs this copy, and the runner's device, for code that creates layers or metrics."""
        imported = [(module, name) for module, name in self._values if module in sys.modules]
        with device_scope(has_gpu=self._has_gpu), ExitStack() as stack:
            for module, name in imported:
                value = self._values[module, name]
                stack.enter_context(patch_attribute(sys.modules[module], name, value))
            yield
            for module, name in imported:
                self._values[module, name] = getattr(sys.modules[module], name)


def device_scope(*, has_gpu: bool) -> AbstractContextManager[object]:
    """Places variables and operations on the CPU, unless the runner was given a GPU.

    A worker without a GPU sees none, so this matters on the driver. Hiding the GPUs there cannot be
    undone, and would take them from the user's code. So they stay visible, and TensorFlow is told
    to take their memory only when it needs some, where by default it takes all at its first step.
    """
    gpus = [] if has_gpu else tf.config.get_visible_devices("GPU")
    for gpu in gpus:
        # The user's code may have started TensorFlow already, or have set memory limits of its own.
        with suppress(RuntimeError, ValueError):
            tf.config.experimental.set_memory_growth(gpu, True)
    return tf.device("CPU:0") if gpus else nullcontext()
