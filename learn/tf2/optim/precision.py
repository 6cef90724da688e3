"""Turns on mixed precision and gradient clipping through Keras's own settings."""

import importlib
from importlib.util import find_spec
from typing import Any

from learn.errors import ArgumentError
from learn.step_options import StepOptions
from learn.tf2.adapters.isolation import KerasGlobals
from learn.tf2.adapters.library import KERAS_2, KERAS_3, overrides
from learn.tf2.saving import optimizers

_POLICIES = {"bf16": "mixed_bfloat16", "fp16": "mixed_float16"}


def set_policy(step_options: StepOptions, keras_globals: KerasGlobals) -> None:
    """Sets the dtype policy in both libraries, since it is not yet known which the creator uses."""
    if step_options.precision in _POLICIES:
        libraries = [
            importlib.import_module(name) for name in (KERAS_3, KERAS_2) if find_spec(name)
        ]
        with keras_globals.scope():
            for keras in libraries:
                keras.mixed_precision.set_global_policy(_POLICIES[step_options.precision])


def configure_optimizers(step_options: StepOptions, model: Any) -> None:
    """Sets the optimizers' `global_clipnorm`, and refuses options that conflict with the model."""
    if step_options.accumulate_steps > 1 and overrides(model, "train_step"):
        raise ArgumentError(
            "accumulate_steps needs Keras's own train_step. Move the model's own work into "
            "compute_loss, or accumulate in its train_step."
        )
    for outer in optimizers.optimizers_of(model) if step_options.clip_grad_norm is not None else ():
        optimizer = getattr(outer, "inner_optimizer", outer)  # It sees the unscaled gradients.
        if optimizer.clipnorm is not None or optimizer.clipvalue is not None:
            raise ArgumentError(
                "The optimizer has clipnorm or clipvalue, which Keras cannot combine with "
                "clip_grad_norm=. Leave one of them out."
            )
        optimizer.global_clipnorm = step_options.clip_grad_norm
