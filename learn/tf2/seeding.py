"""Seeds the global random generators, and those that a model's layers hold."""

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
from learn.tf2.adapters.patching import patch_attribute


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seeds TensorFlow, NumPy and Python for the block, and restores their generators after it."""
    eager_context = context.context()
    # TensorFlow has no public way to read its seed, or to go back to having none.
    with (
        patch_attribute(eager_context, "_seed", None),
        patch_attribute(eager_context, "_rng", None),
        seeded_python(seed),
    ):
        tf.random.set_seed(seed % 2**31)
        yield


class RandomState:
    """The random generators of a model's steps, which are seeded anew for each epoch.

    Layers such as Dropout draw other numbers on each worker. A loss that is computed on the global
    batch must draw the same numbers on all workers, and does so within `shared_scope`.
    """

    def __init__(self, model: Any) -> None:
        self._model = model
        # Keras 3's layers hold their state in variables. All of tf_keras's are given this one.
        self._layer_generator = tf.random.Generator.from_seed(0) if is_keras_2(model) else None
        self._shared_generator = tf.random.Generator.from_seed(0)  # equal on all workers
        self.trace_seed = 0  # for the step that is being traced; equal on all workers
        self._shared_scopes = itertools.count()

    @contextmanager
    def step_scope(self) -> Iterator[None]:
        """Makes tf_keras's layers draw from our generator during a step.

        By default they keep their state inside TensorFlow's kernels, where it cannot be saved.
        """
        self._shared_scopes = itertools.count()
        generator = self._layer_generator
        with ExitStack() as stack:
            for layer in layers_of(self._model) if generator is not None else ():
                if (source := getattr(layer, "_random_generator", None)) is not None:
                    stack.enter_context(patch_attribute(source, "_built", True))
                    stack.enter_context(patch_attribute(source, "_rng_type", source.RNG_STATEFUL))
                    stack.enter_context(patch_attribute(source, "_generator", generator))
            yield

    @contextmanager
    def shared_scope(self) -> Iterator[None]:
        """Makes every worker draw the same numbers within this block of a step."""
        with ExitStack() as stack:
            if tf.executing_eagerly():
                seed = int(self._shared_generator.uniform([], 0, 2**31, tf.int64))
                # tf.random.set_seed would also drop every cached kernel, in every step.
                stack.enter_context(patch_attribute(context.context(), "_seed", seed))
                stack.enter_context(patch_attribute(context.context(), "_rng", random.Random(seed)))
            else:
                seed = derive_seed(self.trace_seed, next(self._shared_scopes)) % 2**31
                graph = tf.compat.v1.get_default_graph()
                stack.callback(setattr, graph, "seed", graph.seed)
                graph.seed = seed
            stack.enter_context(seeded_python(seed))
            if not is_keras_2(self._model):
                kind = keras_of(self._model).random.SeedGenerator
                stack.enter_context(patch_attribute(kind, "next", self._wrap_next(kind.next)))
            yield

    def _wrap_next(self, stock_next: Callable[..., Any]) -> Callable[..., Any]:
        """Returns a `SeedGenerator.next` that gives the same seeds on every worker.

        A generator that has a seed and does not belong to the model does so already.
        """

        def next_seed(generator: Any, *args: Any, **kwargs: Any) -> Any:
            is_in_model = any(generator.state is state for state in self._layer_states())
            if is_in_model or generator.get_config()["seed"] is None:
                return self._shared_generator.uniform_full_int([2], tf.int32)
            return stock_next(generator, *args, **kwargs)

        return next_seed

    def reseed(self, worker_seed: int, shared_seed: int) -> None:
        self._shared_generator.reset_from_seed(shared_seed)
        if self._layer_generator is not None:
            self._layer_generator.reset_from_seed(worker_seed)
            return
        for index, state in enumerate(self._layer_states()):
            state.assign([derive_seed(worker_seed, index) % 2**31, 0])

    def capture(self) -> list[Any]:
        return [state.numpy() for state in [*self._layer_states(), self._shared_generator.state]]

    def restore(self, values: list[Any]) -> None:
        states = [*self._layer_states(), self._shared_generator.state]
        for state, value in zip(states, values, strict=False):
            state.assign(value)

    def _layer_states(self) -> list[Any]:
        """Returns the variables that hold the state of the layers' generators."""
        if self._layer_generator is not None:
            return [self._layer_generator.state]
        return [v for v in self._model.variables if v.name == "seed_generator_state"]
