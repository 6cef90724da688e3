"""What training has put into a model, as plain values."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from learn.errors import CheckpointError
from learn.tf2.adapters.library import keras_of, layers_of, weights_of
from learn.tf2.saving import optimizers
from learn.tf2.saving.changes import Changes
from learn.tf2.saving.optimizers import OptimizerState
from learn.tf2.steps import Steps


@dataclass(frozen=True, kw_only=True)
class State:
    weights: list[np.ndarray] = field(default_factory=list)
    # A creator may order its words differently in each process, as list(set(words)) does.
    vocabularies: list[dict[str, Any]] = field(default_factory=list)
    optimizers: list[OptimizerState] = field(default_factory=list)
    builds: list[Any] = field(default_factory=list)  # see Steps.builds
    origin: dict[str, Any] = field(default_factory=dict)  # see origin_of
    # What callbacks have changed in the layers, and in the optimizers and losses.
    attributes: Changes = field(default_factory=dict)
    settings: Changes = field(default_factory=dict)


def origin_of(model: Any) -> dict[str, Any]:
    """How a model that was just created is set to train. It tells resuming from fine-tuning."""
    described = [optimizers.describe(one) for one in optimizers.optimizers_of(model)]
    return {
        "optimizers": [kind for kind, _ in described],
        "rates": [rate for _, rate in described],
        "frozen": [place for place, layer in enumerate(layers_of(model)) if not layer.trainable],
    }


def capture(model: Any, steps: Steps, origin: dict[str, Any]) -> State:
    attributes, settings = steps.changes.capture()
    return State(
        attributes=attributes,
        settings=settings,
        weights=[np.asarray(weight.numpy()) for weight in weights_of(model)],
        vocabularies=vocabularies_of(model),
        optimizers=[optimizers.capture(one, model) for one in optimizers.optimizers_of(model)],
        builds=list(steps.builds),
        origin=origin,
    )


def restore(model: Any, steps: Steps, state: State) -> None:
    """Parts that either side lacks are left alone, so weights can be loaded on their own."""
    remedy = "Build the estimator with the model that was saved."
    try:
        if state.vocabularies:
            set_vocabularies(model, state.vocabularies)
        steps.repeat(state.builds)
        steps.changes.restore(state.attributes | state.settings)
        if state.weights:
            optimizers.assign(weights_of(model), state.weights, "weights")
            refresh(model)
        remedy = "Compile the model with the optimizer that was saved."
        for optimizer, saved in zip(
            optimizers.optimizers_of(model), state.optimizers, strict=False
        ):
            optimizers.restore(optimizer, model, saved)
    except (ValueError, IndexError) as error:
        raise CheckpointError(
            f"The saved state does not fit this model: {error}. {remedy}"
        ) from None


def refresh(model: Any) -> None:
    """A Normalization layer computes with constants that it made from its weights."""
    for layer in layers_of(model):
        if isinstance(layer, keras_of(model).layers.Normalization):
            layer.finalize_state()


def vocabularies_of(model: Any) -> list[dict[str, Any]]:
    """The arguments of `set_vocabulary` for each lookup layer, those inside text layers too."""
    return [_vocabulary(layer) for layer in _lookups(model)]


def set_vocabularies(model: Any, vocabularies: list[dict[str, Any]]) -> None:
    layers = _lookups(model)
    if len(layers) != len(vocabularies):
        raise ValueError(f"it has {len(vocabularies)} lookup layers, and this one {len(layers)}")
    for layer, vocabulary in zip(layers, vocabularies, strict=True):
        if vocabulary != _vocabulary(layer):
            layer.set_vocabulary(**vocabulary)


def _lookups(model: Any) -> list[Any]:
    kinds = keras_of(model).layers
    return [x for x in layers_of(model) if isinstance(x, kinds.StringLookup | kinds.IntegerLookup)]


def _vocabulary(layer: Any) -> dict[str, Any]:
    words = [
        word.item() if isinstance(word, np.generic) else word for word in layer.get_vocabulary()
    ]
    if layer.output_mode == "tf_idf":
        return {"vocabulary": words, "idf_weights": np.asarray(layer.idf_weights).tolist()}
    return {"vocabulary": words}
