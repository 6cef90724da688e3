"""The arguments that the user gave `from_keras` or `load`, and how they become a model."""

import importlib
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from learn.creators import count_arguments, create
from learn.errors import ArgumentError
from learn.serialization import Serialized
from learn.step_options import StepOptions
from learn.tf2.adapters.library import KERAS_2, KERAS_3, is_compiled, library_of
from learn.tf2.saving.keras_files import SavedModel


def registered_objects() -> dict[str, dict[str, Any]]:
    """Returns the user's custom objects that are registered in this process, for each Keras.

    Pickling a class does not carry its `register_keras_serializable` along, so the workers repeat
    the registration.
    """
    libraries = (sys.modules[name] for name in (KERAS_3, KERAS_2) if name in sys.modules)
    by_library = {keras.__name__: dict(keras.utils.get_custom_objects()) for keras in libraries}
    return {name: objects for name, objects in by_library.items() if objects}


@dataclass(frozen=True, kw_only=True)
class KerasSpec:
    """Describes a model so that any process can build it."""

    model_creator: Callable[..., Any] | None = None
    compile_args_creator: Callable[..., Any] | None = None
    config: dict[str, Any] = field(default_factory=dict)
    step_options: StepOptions = field(default_factory=StepOptions)
    saved: SavedModel | None = None  # set by `load`, and used in place of the creator
    registered: dict[str, dict[str, Any]] = field(default_factory=registered_objects)

    def check(self) -> None:
        """Checks the creators as far as that is possible without calling them."""
        for role in ("model_creator", "compile_args_creator"):
            creator = getattr(self, role)
            if creator is None:
                continue
            if not callable(creator) or library_of(creator):
                raise ArgumentError(
                    f"{role}= takes a function of the config, not {creator!r}. It is called on "
                    "each worker. To start from a ready model, save it and call load()."
                )
            count_arguments(creator, f"{role}=", "config")

    def check_has_model(self) -> None:
        if self.model_creator is None and self.saved is None:
            raise ArgumentError(
                "This estimator has no model. Pass model_creator= to from_keras, or call load()."
            )

    def serialize(self) -> "Serialized[Serialized[KerasSpec]]":
        """Serializes the spec twice, so that only the runner unpickles its contents.

        `RunnerFactory` opens the outer layer before the strategy exists. Unpickling a tensor at
        that point would start TensorFlow before it has joined its cluster.
        """
        return Serialized.of(Serialized.of(self))

    def build_model(self, config: dict[str, Any]) -> Any:
        """Creates or loads the model, and compiles it if `compile_args_creator` has to."""
        self._register_custom_objects()
        if self.saved is not None:
            model = self.saved.load()
        else:
            self.check_has_model()
            assert self.model_creator is not None
            model = create(self.model_creator, config=config)
        keras = library_of(model)
        if keras is None or not isinstance(model, keras.Model):
            raise ArgumentError(
                f"model_creator= must return a Keras model, and returned {model!r}."
            )
        if (backend := keras.backend.backend()) != "tensorflow":
            raise ArgumentError(
                f"Keras is using its {backend} backend, and orca needs TensorFlow. Set the "
                "environment variable KERAS_BACKEND=tensorflow before Keras is imported."
            )
        if not is_compiled(model) and self.compile_args_creator is not None:
            arguments = create(self.compile_args_creator, config=config)
            if not isinstance(arguments, Mapping):
                raise ArgumentError(
                    "compile_args_creator= must return a dict of arguments for compile(), and "
                    f"returned {arguments!r}."
                )
            model.compile(**arguments)
        return model

    def _register_custom_objects(self) -> None:
        for library, objects in self.registered.items():
            utils = importlib.import_module(library).utils
            for key, value in objects.items():
                package, is_registered, name = key.rpartition(">")
                utils.get_custom_objects().pop(key, None)
                if is_registered:
                    utils.register_keras_serializable(package, name)(value)
                else:
                    utils.get_custom_objects()[key] = value
