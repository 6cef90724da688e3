"""Seeds the global generators, and those that a model's layers keep for themselves."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import context

from learn.plan import derive_seed
from learn.seeding import seeded_python
from learn.tf2.library import is_keras_2, layers_of
from learn.tf2.patching import replaced


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seeds TensorFlow, NumPy and Python, and puts their generators back afterwards."""
    eager = context.context()
    # TensorFlow has no public way to read its seed, or to go back to having none.
    with replaced(eager, "_seed", None), replaced(eager, "_rng", None), seeded_python(seed):
        tf.random.set_seed(seed % 2**31)
        yield


class LayerNoise:
    """The random state of Dropout and its like. It is set anew for each epoch."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._generator = tf.random.Generator.from_seed(0) if is_keras_2(model) else None

    @contextmanager
    def attached(self) -> Iterator[None]:
        """Held round a step. tf_keras's layers otherwise keep their state inside their kernels."""
        with ExitStack() as stack:
            for layer in layers_of(self._model) if self._generator is not None else ():
                if (source := getattr(layer, "_random_generator", None)) is not None:
                    stack.enter_context(replaced(source, "_built", True))
                    stack.enter_context(replaced(source, "_rng_type", source.RNG_STATEFUL))
                    stack.enter_context(replaced(source, "_generator", self._generator))
            yield

    def reseed(self, seed: int) -> None:
        if self._generator is not None:
            self._generator.reset_from_seed(seed)
            return
        for number, state in enumerate(self._states()):
            state.assign([derive_seed(seed, number) % 2**31, 0])

    def capture(self) -> list[Any]:
        return [state.numpy() for state in self._states()]

    def restore(self, values: list[Any]) -> None:
        for state, value in zip(self._states(), values, strict=False):
            state.assign(value)

    def _states(self) -> list[Any]:
        if self._generator is not None:
            return [self._generator.state]
        return [v for v in self._model.variables if v.name == "seed_generator_state"]
