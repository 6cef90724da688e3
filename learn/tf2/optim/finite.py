"""Finds the weights of a Keras model that training has made NaN or infinite."""

from typing import Any

import numpy as np
import tensorflow as tf

from learn.tf2.adapters.library import keras_of, layers_of, weights_of


class NonFiniteWeights:
    """Finds the NaNs and infinities that training has made. A model may hold others on purpose.

    A weight may keep as many as it had when it was first seen, except that a trainable one may have
    no NaN. One that is not trainable, such as a mask, may also gain infinities, unless it is a
    statistic of a BatchNormalization layer.
    """

    def __init__(self, model: Any) -> None:
        self._model = model
        self._allowed: dict[int, tuple[int, int]] = {}  # the counts at first sight, by weight id

    def register_new_weights(self) -> None:
        """Records how many NaNs and infinities each weight has that is new since the last call."""
        for weight in weights_of(self._model):
            if id(weight) not in self._allowed:
                self._allowed[id(weight)] = _count_non_finite(weight)

    def find(self) -> str | None:
        """Returns the name of the first weight that holds more than it may, or None."""
        norm_type = keras_of(self._model).layers.BatchNormalization
        norms = (layer for layer in layers_of(self._model) if isinstance(layer, norm_type))
        statistics = {id(weight) for layer in norms for weight in layer.weights}
        for weight in weights_of(self._model):
            nans, infinities = _count_non_finite(weight)
            allowed_nans, allowed_infinities = self._allowed.get(id(weight), (0, 0))
            must_be_finite = weight.trainable or id(weight) in statistics
            has_nans = nans > (0 if weight.trainable else allowed_nans)
            if has_nans or (must_be_finite and infinities > allowed_infinities):
                return str(getattr(weight, "path", weight.name))
        return None


def _count_non_finite(weight: Any) -> tuple[int, int]:
    """Returns the numbers of NaNs and of infinities."""
    if not tf.as_dtype(weight.dtype).is_floating or np.isfinite(values := weight.numpy()).all():
        return 0, 0
    return int(np.isnan(values).sum()), int(np.isinf(values).sum())
