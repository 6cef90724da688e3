"""Seeds the global generators, and those that a model's layers keep for themselves."""

import itertools
import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import context

from learn.data.plan import derive_seed
from learn.seeding import seeded_python
from learn.tf2.adapters.library import is_keras_2, keras_of, layers_of
from learn.tf2.adapters.patching import replaced


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seeds TensorFlow, NumPy and Python, and puts their generators back afterwards."""
    eager = context.context()
    # TensorFlow has no public way to read its seed, or to go back to having none.
    with replaced(eager, "_seed", None), replaced(eager, "_rng", None), seeded_python(seed):
        tf.random.set_seed(seed % 2**31)
        yield


class LayerNoise:
    """The random state of Dropout and its like, and of a loss. It is set anew for each epoch."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._generator = tf.random.Generator.from_seed(0) if is_keras_2(model) else None
        self._shared = tf.random.Generator.from_seed(0)  # It has the same state on every worker.
        self.trace_seed = 0  # The workers share it, for the step that is being traced.
        self._shared_blocks = itertools.count()

    @contextmanager
    def attached(self) -> Iterator[None]:
        """Held round a step. tf_keras's layers otherwise keep their state inside their kernels."""
        self._shared_blocks = itertools.count()
        with ExitStack() as stack:
            for layer in layers_of(self._model) if self._generator is not None else ():
                if (source := getattr(layer, "_random_generator", None)) is not None:
                    stack.enter_context(replaced(source, "_built", True))
                    stack.enter_context(replaced(source, "_rng_type", source.RNG_STATEFUL))
                    stack.enter_context(replaced(source, "_generator", self._generator))
            yield

    @contextmanager
    def shared(self) -> Iterator[None]:
        """Makes every worker draw the same numbers within this block of a step."""
        with ExitStack() as stack:
            if tf.executing_eagerly():
                seed = int(self._shared.uniform([], 0, 2**31, tf.int64))
                # tf.random.set_seed would also drop every cached kernel, in every step.
                stack.enter_context(replaced(context.context(), "_seed", seed))
                stack.enter_context(replaced(context.context(), "_rng", random.Random(seed)))
            else:
                seed = derive_seed(self.trace_seed, next(self._shared_blocks)) % 2**31
                graph = tf.compat.v1.get_default_graph()
                stack.callback(setattr, graph, "seed", graph.seed)
                graph.seed = seed
            stack.enter_context(seeded_python(seed))
            if not is_keras_2(self._model):
                kind = keras_of(self._model).random.SeedGenerator
                stack.enter_context(replaced(kind, "next", self._sharing(kind.next)))
            yield

    def _sharing(self, stock_next: Callable[..., Any]) -> Callable[..., Any]:
        """A SeedGenerator that has a seed and is not the model's is alike everywhere already."""

        def next_seed(generator: Any, *args: Any, **named: Any) -> Any:
            is_own = any(generator.state is state for state in self._states())
            if is_own or generator.get_config()["seed"] is None:
                return self._shared.uniform_full_int([2], tf.int32)
            return stock_next(generator, *args, **named)

        return next_seed

    def reseed(self, seed: int, shared_seed: int) -> None:
        self._shared.reset_from_seed(shared_seed)
        if self._generator is not None:
            self._generator.reset_from_seed(seed)
            return
        for number, state in enumerate(self._states()):
            state.assign([derive_seed(seed, number) % 2**31, 0])

    def capture(self) -> list[Any]:
        return [state.numpy() for state in [*self._states(), self._shared.state]]

    def restore(self, values: list[Any]) -> None:
        for state, value in zip([*self._states(), self._shared.state], values, strict=False):
            state.assign(value)

    def _states(self) -> list[Any]:
        if self._generator is not None:
            return [self._generator.state]
        return [v for v in self._model.variables if v.name == "seed_generator_state"]
