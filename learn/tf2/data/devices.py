"""Keeps a Keras model off the GPUs in a process that orca shares with the user's own code."""

from contextlib import AbstractContextManager, nullcontext, suppress

import tensorflow as tf


def placement(*, has_gpu: bool) -> AbstractContextManager[object]:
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
