"""Copies the state of a model and its optimizers to and from plain values."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from learn.errors import CheckpointError
from learn.tf2.adapters.library import keras_of, layers_of, weights_of
from learn.tf2.saving import optimizers
from learn.tf2.saving.changes import Changes
from learn.tf2.saving.optimizers import OptimizerState
from learn.tf2.steps import StepFunctions


@dataclass(frozen=True, kw_only=True)
class ModelState:
    """Everything that training changes in a model. Checkpoints store these fields by name."""

    weights: list[np.ndarray] = field(default_factory=list)
    # These are saved because a creator may order its words differently in each process, as
    # list(set(words)) does.
    vocabularies: list[dict[str, Any]] = field(default_factory=list)
    optimizers: list[OptimizerState] = field(default_factory=list)
    builds: list[Any] = field(default_factory=list)  # see StepFunctions.builds
    origin: dict[str, Any] = field(default_factory=dict)  # see origin_of
    attributes: Changes = field(default_factory=dict)  # what callbacks changed in the layers
    settings: Changes = field(default_factory=dict)  # the same for the optimizers and losses


def origin_of(model: Any) -> dict[str, Any]:
    """Returns the optimizers, learning rates and frozen layers of a model that was just created.

    `load_weights` compares them with a file's, to tell continued training from fine-tuning.
    """
    described = [optimizers.describe(each) for each in optimizers.optimizers_of(model)]
    return {
        "optimizers": [kind for kind, _ in described],
        "rates": [rate for _, rate in described],
        "frozen": [index for index, layer in enumerate(layers_of(model)) if not layer.trainable],
    }


def capture(model: Any, steps: StepFunctions, origin: dict[str, Any]) -> ModelState:
    attributes, settings = steps.changes.capture()
    return ModelState(
        attributes=attributes,
        settings=settings,
        weights=[np.asarray(weight.numpy()) for weight in weights_of(model)],
        vocabularies=vocabularies_of(model),
        optimizers=[optimizers.capture(each, model) for each in optimizers.optimizers_of(model)],
        builds=list(steps.builds),
        origin=origin,
    )


def restore(model: Any, steps: StepFunctions, state: ModelState) -> None:
    """Loads the state. Parts that either side lacks are skipped, so weights can be loaded alone."""
    remedy = "Build the estimator with the model that was saved."
    try:
        if state.vocabularies:
            set_vocabularies(model, state.vocabularies)
        steps.replay_builds(state.builds)
        steps.changes.restore(state.attributes | state.settings)
        if state.weights:
            optimizers.assign(weights_of(model), state.weights, "weights")
            refresh_normalization(model)
        remedy = "Compile the model with the optimizer that was saved."
        pairs = zip(optimizers.optimizers_of(model), state.optimizers, strict=False)
        for optimizer, saved in pairs:
            optimizers.restore(optimizer, model, saved)
    except (ValueError, IndexError) as error:
        raise CheckpointError(
            f"The saved state does not fit this model: {error}. {remedy}"
        ) from None


def refresh_normalization(model: Any) -> None:
    """Recomputes the constants that Normalization layers derive from their weights."""
    for layer in layers_of(model):
        if isinstance(layer, keras_of(model).layers.Normalization):
            layer.finalize_state()


def vocabularies_of(model: Any) -> list[dict[str, Any]]:
    """Returns the arguments of `set_vocabulary` for each lookup layer, also inside text layers."""
    return [_vocabulary(layer) for layer in _lookup_layers(model)]


def set_vocabularies(model: Any, vocabularies: list[dict[str, Any]]) -> None:
    layers = _lookup_layers(model)
    if len(layers) != len(vocabularies):
        raise ValueError(f"it has {len(vocabularies)} lookup layers, and this one {len(layers)}")
    for layer, vocabulary in zip(layers, vocabularies, strict=True):
        if vocabulary != _vocabulary(layer):
            layer.set_vocabulary(**vocabulary)


def _lookup_layers(model: Any) -> list[Any]:
    layer_types = keras_of(model).layers
    return [
        x
        for x in layers_of(model)
        if isinstance(x, layer_types.StringLookup | layer_types.IntegerLookup)
    ]


def _vocabulary(layer: Any) -> dict[str, Any]:
    words = [
        word.item() if isinstance(word, np.generic) else word for word in layer.get_vocabulary()
    ]
    if layer.output_mode == "tf_idf":
        return {"vocabulary": words, "idf_weights": np.asarray(layer.idf_weights).tolist()}
    return {"vocabulary": words}
