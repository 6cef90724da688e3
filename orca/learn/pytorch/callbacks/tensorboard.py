"""A callback that writes charts for TensorBoard during training."""

import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from learn import metric_names
from learn.pytorch.metrics.reporting import gather_step_stats
from learn.pytorch.runner_view import RunnerView
from orca.data import storage
from orca.data.file import put_local_file_to_remote
from orca.learn import _arguments as arguments
from orca.learn._fit_request import FitContext
from orca.learn._output_folder import check_folder
from orca.learn.pytorch.callbacks import _on_driver
from orca.learn.pytorch.callbacks._on_driver import DriverCallback, Receiver
from ray_context.environment import extras

__all__ = ["TensorBoardCallback"]

_DEFAULT_FOLDER = "runs"  # SummaryWriter makes a folder in it when it is given none.
# The shortest time between two uploads to a remote folder, each of which sends the whole file.
_UPLOAD_SECONDS = 10.0


class TensorBoardCallback(DriverCallback):
    """Writes the statistics of all workers together as TensorBoard charts, from the driver.

    Args:
        log_dir: A folder on the driver, or a remote one. By default, a new folder under `runs`.
        freq: "epoch" charts by epoch. "batch", or a number of steps, charts by step.
        **writer_kw: For torch's `SummaryWriter`.
    """

    def __init__(
        self,
        log_dir: str | os.PathLike[str] | None = None,
        freq: str | int = "epoch",
        **writer_kw: Any,
    ) -> None:
        extras.require(type(self).__name__, "tensorboard")
        if isinstance(freq, str):
            self._every = int(arguments.choice("freq", freq, ("epoch", "batch")) == "batch")
        else:
            self._every = arguments.count("freq", freq)
        self.log_dir, self.freq, self._writer_kw = log_dir, freq, writer_kw

    def after_train_iter(self, runner: RunnerView) -> None:
        if self.every_n_iter(runner, self._every):
            values = dict(metric_names.of_fit(gather_step_stats(runner.train_state)))
            self._send_to_driver(runner, ("step", runner.global_step, values))

    def after_train_epoch(self, runner: RunnerView) -> None:
        values = _on_driver.scalars(runner.epoch_stats)
        if self._every:  # An epoch's mean must not go into the chart of the steps' values.
            values = {name: value for name, value in values.items() if name.startswith("val_")}
        self._send_to_driver(
            runner, ("epoch", runner.global_step if self._every else runner.epochs, values)
        )

    @contextmanager
    def _open_on_driver(self, fit: FitContext) -> Iterator[Receiver]:
        from torch.utils.tensorboard import SummaryWriter  # an optional dependency

        target = None if self.log_dir is None else storage.resolve(self.log_dir)
        with ExitStack() as stack:
            folder, upload_time = target and target.path, -_UPLOAD_SECONDS
            check_folder(target or storage.resolve(_DEFAULT_FOLDER))
            if is_remote := target is not None and not target.is_local:
                folder = stack.enter_context(tempfile.TemporaryDirectory())
                stack.callback(put_local_file_to_remote, folder, str(target))
            writer = stack.enter_context(SummaryWriter(folder, **self._writer_kw))

            def write(step: int, values: dict[str, float]) -> None:
                nonlocal upload_time
                for name, value in values.items():
                    writer.add_scalar(name, value, step)
                writer.flush()
                if is_remote and time.monotonic() > upload_time + _UPLOAD_SECONDS:
                    put_local_file_to_remote(writer.log_dir, str(target))
                    upload_time = time.monotonic()

            yield _on_driver.once_per_step(write)
