"""A callback that logs to Weights & Biases."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from learn.pytorch.runner_view import RunnerView
from orca.learn import _arguments as arguments
from orca.learn._fit_request import FitContext
from orca.learn._reporting.redaction import redacted
from orca.learn.pytorch.callbacks import _on_driver
from orca.learn.pytorch.callbacks._on_driver import DriverCallback, Receiver
from ray_context.environment import extras

__all__ = ["WandbLoggerCallback"]

_BINS = 64


class WandbLoggerCallback(DriverCallback):
    """Logs each epoch's statistics to one run, from the driver, so only it needs the API key.

    Args:
        project: The name of the project in which a new run is started.
        log_config: Adds the estimator's config to the run's, with its secrets masked.
        watch_model: Adds a histogram of each parameter, and of its last gradient.
        **init_kw: For `wandb.init`.
    """

    def __init__(
        self, project: str, log_config: bool = False, watch_model: bool = False, **init_kw: Any
    ) -> None:
        extras.require(type(self).__name__, "wandb")
        self.project, self._init_kw = project, init_kw
        self.log_config = arguments.flag("log_config", log_config)
        self.watch_model = arguments.flag("watch_model", watch_model)

    def after_train_epoch(self, runner: RunnerView) -> None:
        values: dict[str, Any] = _on_driver.scalars(runner.epoch_stats)
        models = runner.train_state.bare_models if self.watch_model and runner.rank == 0 else []
        for number, model in enumerate(models):
            for name, parameter in model.named_parameters(str(number) if len(models) > 1 else ""):
                values[f"parameters/{name}"] = _histogram(parameter)
                if parameter.grad is not None:
                    values[f"gradients/{name}"] = _histogram(parameter.grad)
        self._send_to_driver(runner, ("epoch", runner.epochs, values))

    @contextmanager
    def _open_on_driver(self, fit: FitContext) -> Iterator[Receiver]:
        import wandb  # an optional dependency

        users_run = wandb.run  # A run that the user has started is left open.
        run = users_run or wandb.init(project=self.project, **self._init_kw)
        if self.log_config:
            run.config.setdefaults(redacted(fit.spec.config))

        def write(epoch: int, values: dict[str, Any]) -> None:
            charts = {
                name: wandb.Histogram(np_histogram=value) if isinstance(value, tuple) else value
                for name, value in values.items()
            }
            run.log({"epoch": epoch, **charts})

        exit_code = 1
        try:
            yield _on_driver.once_per_step(write)
            exit_code = 0
        finally:
            if users_run is None:
                run.finish(exit_code)


def _histogram(tensor: torch.Tensor) -> tuple[np.ndarray, np.ndarray]:
    values = (tensor.coalesce().values() if tensor.is_sparse else tensor).detach().double()
    return np.histogram(values[values.isfinite()].numpy(force=True), _BINS)
