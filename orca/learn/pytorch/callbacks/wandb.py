"""Charts in Weights & Biases."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from learn.pytorch.runner import TorchRunner
from orca.learn import _arguments as arguments
from orca.learn._reporting.redaction import redacted
from orca.learn.pytorch.callbacks import _reporter
from orca.learn.pytorch.callbacks._reporter import Listener, Reporter, Run

__all__ = ["WandbLoggerCallback"]

_BINS = 64


class WandbLoggerCallback(Reporter):
    """Logs each epoch's statistics to one run, from the driver, which alone needs the key.

    Args:
        log_config: Adds the estimator's config to the run's, with its secrets masked.
        watch_model: Adds a histogram of each parameter, and of its last gradient.
        **init_kw: For `wandb.init`.
    """

    def __init__(
        self, project: str, log_config: bool = False, watch_model: bool = False, **init_kw: Any
    ) -> None:
        super().__init__()
        _reporter.require(self, "wandb")
        self.project, self._init_kw = project, init_kw
        self.log_config = arguments.flag("log_config", log_config)
        self.watch_model = arguments.flag("watch_model", watch_model)

    def after_train_epoch(self, runner: TorchRunner) -> None:
        values: dict[str, Any] = _reporter.scalars(runner.epoch_stats)
        models = runner._bare_models if self.watch_model and runner.rank == 0 else []
        for number, model in enumerate(models):
            for name, parameter in model.named_parameters(str(number) if len(models) > 1 else ""):
                values[f"parameters/{name}"] = _histogram(parameter)
                if parameter.grad is not None:
                    values[f"gradients/{name}"] = _histogram(parameter.grad)
        self._tell(runner, ("epoch", runner.epochs, values))

    @contextmanager
    def _listening(self, run: Run) -> Iterator[Listener]:
        import wandb  # only now, since it is optional

        own = wandb.run  # the user's, which is theirs to finish
        logged = own or wandb.init(project=self.project, **self._init_kw)
        if self.log_config:
            logged.config.setdefaults(redacted(run.estimator._config))

        def write(epoch: int, values: dict[str, Any]) -> None:
            charts = {
                name: wandb.Histogram(np_histogram=value) if isinstance(value, tuple) else value
                for name, value in values.items()
            }
            logged.log({"epoch": epoch, **charts})

        exit_code = 1
        try:
            yield _reporter.once_each(write)
            exit_code = 0
        finally:
            if own is None:
                logged.finish(exit_code)


def _histogram(tensor: torch.Tensor) -> tuple[np.ndarray, np.ndarray]:
    values = (tensor.coalesce().values() if tensor.is_sparse else tensor).detach().double()
    return np.histogram(values[values.isfinite()].numpy(force=True), _BINS)
