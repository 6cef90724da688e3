"""What an estimator shows of itself. It runs none of the user's code, and asks no cluster."""

from __future__ import annotations

import reprlib
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from learn.state.snapshot import Snapshot
from orca.learn._reporting.history import scores_among
from orca.learn._reporting.redaction import redacted
from ray_context.summary_table import SummaryTable, pluralize

if TYPE_CHECKING:
    from orca.learn._estimator import BaseEstimator

_MOST_KEYS = 20
_LONGEST_SETTING = 60


def table_of(estimator: BaseEstimator, *, in_full: bool) -> SummaryTable:
    """Counting parameters reads all the weights, which is too much for a mere `repr`."""
    manager, shape, framework = estimator._manager, estimator._shape, estimator._states.name
    snapshot = manager.snapshot
    each = pluralize(shape.cores, "core") + (
        f" and {pluralize(shape.gpus, 'GPU')}" * bool(shape.gpus)
    )
    rows = {
        "backend": manager.factory.strategy.title,
        "workers": f"{shape.workers}, with {each} each, on {pluralize(shape.nodes, 'node')}",
        "trained": f"{pluralize(snapshot.epoch, 'epoch')}, "
        + pluralize(snapshot.global_step, "step"),
    }
    if in_full:
        last = snapshot.history[-1] if snapshot.history else {}
        rows |= {
            "last epoch": ", ".join(f"{name}={last[name]:.4g}" for name in scores_among(last)),
            "parameters": _parameters(framework, snapshot),
            "config": _config(estimator._config),
            "seed": str(snapshot.seed),
            "model_dir": estimator._model_dir.redacted if estimator._model_dir else "",
        }
    return SummaryTable(
        f"{framework} Estimator", {name: text for name, text in rows.items() if text}
    )


def _parameters(framework: str, snapshot: Snapshot) -> str:
    """With buffers such as BatchNorm's statistics, which a state dict does not tell apart."""
    if snapshot.state is None:
        return "not built yet"
    if framework == "Keras":
        from learn.tf2.saving.checkpoint import state_of

        return f"{sum(weight.size for weight in state_of(snapshot).weights):,}"
    import torch

    from learn.pytorch.saving.checkpoint import parts_of

    values = (value for state in parts_of(snapshot)["models"] for value in state.values())
    tensors = [v for v in values if torch.is_tensor(v) and not torch.nn.parameter.is_lazy(v)]
    # By address, so that tied weights count once.
    sizes = {t.data_ptr() if t.layout == torch.strided else id(t): t.numel() for t in tensors}
    return f"{sum(sizes.values()):,}"


def _config(config: Mapping[str, Any]) -> str:
    first = redacted(dict(list(config.items())[:_MOST_KEYS]))
    shown = [f"{key}={reprlib.repr(value)}" for key, value in first.items()]
    shown = [s if len(s) <= _LONGEST_SETTING else f"{s[:_LONGEST_SETTING]}..." for s in shown]
    return ", ".join(shown + ["..."] * (len(config) > _MOST_KEYS))
