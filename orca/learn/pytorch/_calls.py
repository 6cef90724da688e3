"""The checks of a torch estimator's calls that depend on its callbacks and its operator."""

from collections.abc import Callable, Iterable, Mapping, Sized
from typing import Any

from torch.utils.data import DistributedSampler

from learn.creators import count_arguments
from learn.data.columns import Selection
from learn.errors import ArgumentError
from learn.pytorch.adapters.operator import TrainingOperator, overrides
from learn.pytorch.callbacks import CallbackList, MainCallback
from learn.pytorch.spec import TorchSpec
from learn.serialization import Serialized
from orca._ported.torch_callbacks import translated
from orca.learn.pytorch.callbacks.tqdm import TqdmCallback


def creators(operator: Any, **given: Any) -> dict[str, Any]:
    """With those that the operator's class brings."""
    if operator is None:
        return given
    if not (isinstance(operator, type) and issubclass(operator, TrainingOperator)):
        raise ArgumentError(
            f"training_operator_cls= takes a subclass of TrainingOperator, not {operator!r}."
        )
    brought = {role: x for role in given if (x := operator._creators.get(role)) is not None}
    if twice := [role for role in brought if given[role] not in (None, brought[role])]:
        raise ArgumentError(f"{twice[0]}= was given to from_creators too. Leave one of them out.")
    return given | brought


def hook(given: Any) -> Serialized[Callable[[], object]] | None:
    if given is None:
        return None
    if not callable(given):
        raise ArgumentError(f"initialization_hook= takes a function, not {given!r}.")
    count_arguments(given, "initialization_hook=")
    return Serialized.of(given)


def data(spec: TorchSpec, given: Any) -> Any:
    found = spec.operator._creators.get("data") if given is None and spec.operator else given
    if found is None:
        raise ArgumentError("Pass data=, or give TrainingOperator.from_creators a data_creator.")
    return found


def info(given: Any) -> dict[str, Any]:
    if not isinstance(given, Mapping | None):
        raise ArgumentError(f"info must be a dict, not {given!r}.")
    return dict(given or {})


def hooks(callbacks: Any) -> CallbackList:
    return CallbackList(translated(callbacks))


def shows_bar(spec: TorchSpec, given: CallbackList) -> bool | None:
    return any(isinstance(callback, TqdmCallback) for callback in given) or spec.use_tqdm


def may_save(spec: TorchSpec, given: CallbackList) -> bool:
    """Returns whether code of the user's runs on the workers with access to the runner."""
    return spec.operator is not None or any(type(c) is not MainCallback for c in given)


def require(spec: TorchSpec, call: str, *roles: str) -> None:
    for role in roles:
        if getattr(spec, role) is None:
            raise ArgumentError(f"{call} needs {role}=. Pass it to Estimator.from_torch.")


def check_fit(spec: TorchSpec, given: CallbackList) -> bool:
    """Gives whether the user's own code computes the loss, and so may need no labels."""
    is_operators = overrides(spec.operator, "train_epoch", "train_batch")
    is_custom = is_operators or given.overrides("on_iter_forward", "on_train_forward")
    require(spec, "fit", "model", *["optimizer"] * (not is_operators), *["loss"] * (not is_custom))
    if spec.step_options.accumulate_steps > 1 and (
        is_operators or given.overrides("on_iter_backward")
    ):
        raise ArgumentError(
            "accumulate_steps needs the stock backward pass, which on_iter_backward, train_batch "
            "and train_epoch replace. Accumulate there, or clip with clip_grad_norm= instead."
        )
    return is_custom


def check_evaluate(spec: TorchSpec, given: CallbackList) -> bool:
    """As `check_fit`."""
    is_custom = given.overrides("on_iter_forward", "on_val_forward") or overrides(
        spec.operator, "validate", "validate_batch", "forward_batch"
    )
    require(spec, "evaluate", "model", *["loss"] * (not (is_custom or spec.metrics)))
    return is_custom


def check_loader_settings(config: Mapping[str, Any], selection: Selection) -> None:
    if (collate := config.get("collate_fn")) is not None and not callable(collate):
        raise ArgumentError(f"config['collate_fn'] must be a function of rows, not {collate!r}.")
    if collate is not None and selection.weight is not None:
        raise ArgumentError(
            "Rows' weights cannot follow them through config['collate_fn'], which may reorder "
            "them. Use transform= in its place."
        )
    samplers = {
        key: x for key in ("sampler", "batch_sampler") if (x := config.get(key)) is not None
    }
    if len(samplers) > 1:
        raise ArgumentError("Put sampler or batch_sampler in config, not both.")
    for key, sampler in samplers.items():
        is_sampler = isinstance(sampler, Iterable) and isinstance(sampler, Sized)
        if not is_sampler or isinstance(sampler, DistributedSampler):
            raise ArgumentError(
                f"config[{key!r}] must be an object with a length that gives row numbers over all "
                f"the data, which is then split for you, not {sampler!r}."
            )
