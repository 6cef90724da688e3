"""Makes the table that an estimator shows of itself, without running user code or asking Ray."""

from __future__ import annotations

import reprlib
from collections.abc import Mapping
from typing import Any

from learn.metric_names import of_fit, scores_among
from learn.state.snapshot import Snapshot
from orca.learn._reporting.redaction import redacted
from orca.learn._spec import EstimatorSpec
from ray_context.sizing import WorkerShape
from ray_context.summary_table import SummaryTable, pluralize

_MAX_CONFIG_KEYS = 20
_MAX_SETTING_LENGTH = 60


def summary_table(
    spec: EstimatorSpec, snapshot: Snapshot, shape: WorkerShape | None, *, in_full: bool
) -> SummaryTable:
    """Returns the table. The full one reads all the weights, which is too slow for a `repr`."""
    epochs, steps = pluralize(snapshot.epoch, "epoch"), pluralize(snapshot.global_step, "step")
    rows = {
        "backend": spec.factory.strategy.title,
        "workers": "" if shape is None else _format_workers(shape),
        "preprocessor": _format_preprocessor(spec),
        "trained": f"{epochs}, {steps}",
    }
    if in_full:
        last = of_fit(snapshot.history[-1] if snapshot.history else {}).by_name()
        count = None if snapshot.state is None else spec.framework.count_parameters(snapshot)
        rows |= {
            "last epoch": ", ".join(f"{name}={last[name]:.4g}" for name in scores_among(last)),
            "parameters": "not built yet" if count is None else f"{count:,}",
            "config": _format_config(spec.config),
            "seed": str(snapshot.seed),
            "model_dir": spec.model_dir.redacted if spec.model_dir else "",
        }
    title = f"{spec.framework.name} Estimator"
    return SummaryTable(title, {name: text for name, text in rows.items() if text})


def _format_workers(shape: WorkerShape) -> str:
    resources = pluralize(shape.cores, "core")
    if shape.gpus:
        resources += f" and {pluralize(shape.gpus, 'GPU')}"
    return f"{shape.workers}, with {resources} each, on {pluralize(shape.nodes, 'node')}"


def _format_preprocessor(spec: EstimatorSpec) -> str:
    if (fitted := spec.fitted) is None:
        return "not fitted yet" if spec.awaits_fit else ""
    if fitted.function is not None:
        return getattr(fitted.function, "__name__", type(fitted.function).__name__)
    return f"fitted on {pluralize(len(fitted.columns), 'column')}"


def _format_config(config: Mapping[str, Any]) -> str:
    texts = []
    for key, value in redacted(dict(list(config.items())[:_MAX_CONFIG_KEYS])).items():
        text = f"{key}={reprlib.repr(value)}"
        is_long = len(text) > _MAX_SETTING_LENGTH
        texts.append(f"{text[:_MAX_SETTING_LENGTH]}..." if is_long else text)
    if len(config) > _MAX_CONFIG_KEYS:
        texts.append("...")
    return ", ".join(texts)
