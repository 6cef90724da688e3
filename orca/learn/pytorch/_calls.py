"""Checks those arguments of a torch estimator that involve its callbacks and its operator."""

from collections.abc import Callable, Mapping
from typing import Any

from learn.creators import count_arguments
from learn.errors import ArgumentError
from learn.pytorch.adapters.operator import TrainingOperator, creators_of, overrides
from learn.pytorch.callbacks import CallbackList
from learn.pytorch.spec import TorchSpec
from learn.serialization import Serialized
from orca._ported.torch_callbacks import adapt_old_hooks
from orca.learn.pytorch.callbacks.tqdm import TqdmCallback


def merge_creators(operator: Any, **given: Any) -> dict[str, Any]:
    """Returns the given creators, together with those from `TrainingOperator.from_creators`."""
    if operator is None:
        return given
    if not (isinstance(operator, type) and issubclass(operator, TrainingOperator)):
        raise ArgumentError(
            f"training_operator_cls= takes a subclass of TrainingOperator, not {operator!r}."
        )
    operators = {role: x for role in given if (x := creators_of(operator).get(role)) is not None}
    if twice := [role for role in operators if given[role] not in (None, operators[role])]:
        raise ArgumentError(
            f"{twice[0]}= was given to both from_torch and TrainingOperator.from_creators. Leave "
            "one of them out."
        )
    return given | operators


def serialize_hook(hook: Any) -> Serialized[Callable[[], object]] | None:
    if hook is None:
        return None
    if not callable(hook):
        raise ArgumentError(f"initialization_hook= takes a function, not {hook!r}.")
    count_arguments(hook, "initialization_hook=")
    return Serialized.of(hook)


def resolve_data(spec: TorchSpec, data: Any) -> Any:
    """Returns a call's data, which by default is the data creator of the operator's class."""
    if data is None and spec.operator is not None:
        data = creators_of(spec.operator).get("data")
    if data is None:
        raise ArgumentError(
            "This call has no data. Pass data=, or give TrainingOperator.from_creators a "
            "data_creator."
        )
    return data


def check_info(info: Any) -> dict[str, Any]:
    if not isinstance(info, Mapping | None):
        raise ArgumentError(f"info must be a dict, not {info!r}.")
    return dict(info or {})


def callback_list(callbacks: Any) -> CallbackList:
    """Returns a call's callbacks as the loop takes them, with the older hooks translated."""
    return CallbackList(adapt_old_hooks(callbacks))


def shows_bar(spec: TorchSpec, callbacks: CallbackList) -> bool | None:
    """Returns whether a call shows a progress bar. None means only in a notebook."""
    return any(isinstance(callback, TqdmCallback) for callback in callbacks) or spec.use_tqdm


def require(spec: TorchSpec, call: str, *roles: str) -> None:
    """Raises if the estimator lacks one of these creators."""
    for role in roles:
        if getattr(spec, role) is None:
            raise ArgumentError(f"{call} needs {role}=. Pass it to Estimator.from_torch.")


def check_fit(spec: TorchSpec, callbacks: CallbackList) -> bool:
    """Raises if the estimator cannot train, and returns whether the data must have labels.

    It need not have any if the user's own code computes the loss.
    """
    has_own_step = overrides(spec.operator, "train_epoch", "train_batch")
    has_own_loss = has_own_step or callbacks.overrides("on_iter_forward", "on_train_forward")
    require(spec, "fit", "model")
    if not has_own_step:
        require(spec, "fit", "optimizer")
    if not has_own_loss:
        require(spec, "fit", "loss")
    has_own_backward = has_own_step or callbacks.overrides("on_iter_backward")
    if spec.step_options.accumulate_steps > 1 and has_own_backward:
        raise ArgumentError(
            "accumulate_steps needs the stock backward pass, and your on_iter_backward, "
            "train_batch or train_epoch replaces that. Accumulate the gradients in your own "
            "method. If it only clips them, remove it and pass clip_grad_norm= instead."
        )
    return not has_own_loss


def check_evaluate(spec: TorchSpec, callbacks: CallbackList) -> bool:
    """Raises if the estimator cannot evaluate, and returns whether the data must have labels."""
    has_own_loss = callbacks.overrides("on_iter_forward", "on_val_forward") or overrides(
        spec.operator, "validate", "validate_batch", "forward_batch"
    )
    require(spec, "evaluate", "model")
    if not (has_own_loss or spec.metrics):
        require(spec, "evaluate", "loss")
    return not has_own_loss
