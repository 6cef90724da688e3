"""Works around two faults of Horovod in a worker, where the user's code may call it directly.

Its object collectives unpickle whatever arrives on Gloo's unauthenticated connections, and its
DistributedOptimizer silently averages nothing on Keras 3. A module is patched when it is imported,
since only the user's code knows which framework it wants.
"""

import hmac
import inspect
import pickle
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial, wraps
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any, BinaryIO

import cloudpickle

from ray_context.errors import ContextError

_HMAC_BYTES = 32


@contextmanager
def patching_horovod(secret: bytes, workers: int) -> Iterator[None]:
    """Patches the modules that are loaded, and those that are imported before the block ends."""
    sign = partial(_sign_objects, secret)
    patches: dict[str, Callable[[Any], None]] = {
        "horovod.torch.functions": sign,
        "horovod.tensorflow.functions": sign,
        "horovod._keras": partial(_refuse_keras_3, workers),
    }
    for name in patches.keys() & sys.modules.keys():
        patches[name](sys.modules[name])
    sys.meta_path.insert(0, finder := _PatchingFinder(patches))
    try:
        yield
    finally:
        sys.meta_path.remove(finder)


def _sign_objects(secret: bytes, module: Any) -> None:
    module.cloudpickle = _SignedPickle(secret)


def _refuse_keras_3(workers: int, module: Any) -> None:
    """Makes Horovod refuse a Keras 3 optimizer, also one that `hvd.load_model` creates."""
    create = inspect.unwrap(module.create_distributed_optimizer)  # drops any earlier patch

    @wraps(create)
    def create_unless_keras_3(*, optimizer: Any, **options: Any) -> Any:
        if workers > 1 and any(
            base.__module__.startswith("keras.") for base in type(optimizer).__mro__
        ):
            raise ContextError(
                "Horovod's DistributedOptimizer does not average gradients on Keras 3, so each "
                "worker would train a model of its own. Use Estimator.from_keras with "
                "backend='horovod'. To keep your own loop, build the model and optimizer with "
                "tf_keras and set TF_USE_LEGACY_KERAS=1 in the workers, or average the gradients "
                "with hvd.allreduce and give them to a plain optimizer."
            )
        return create(optimizer=optimizer, **options)

    module.create_distributed_optimizer = create_unless_keras_3


class _SignedPickle:
    """Replaces the module cloudpickle inside Horovod, and puts an HMAC before each pickle."""

    def __init__(self, secret: bytes) -> None:
        self._secret = secret

    def dump(self, value: Any, file: BinaryIO) -> None:
        content = cloudpickle.dumps(value)
        file.writelines([hmac.digest(self._secret, content, "sha256"), content])

    def load(self, file: BinaryIO) -> Any:
        signature, content = file.read(_HMAC_BYTES), file.read()
        if not hmac.compare_digest(signature, hmac.digest(self._secret, content, "sha256")):
            raise pickle.UnpicklingError(
                "Horovod received an object that no worker of this group has signed, and did not "
                "unpickle it. Check that all workers call the same collectives in the same order, "
                "and that nobody else can reach the cluster's network."
            )
        return pickle.loads(content)


class _PatchingFinder:
    """An import hook that passes a module to its patch once the module's own code has run."""

    def __init__(self, patches: Mapping[str, Callable[[Any], None]]) -> None:
        self._patches = patches

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name in self._patches else None
        if spec is not None and spec.loader is not None:
            exec_module = spec.loader.exec_module

            def exec_and_patch(module: ModuleType) -> None:
                exec_module(module)
                self._patches[name](module)

            vars(spec.loader)["exec_module"] = exec_and_patch
        return spec
