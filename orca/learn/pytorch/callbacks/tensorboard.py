"""Charts in TensorBoard, as training goes on."""

import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from learn.pytorch.runner import TorchRunner
from orca.data import storage
from orca.data.file import put_local_file_to_remote
from orca.learn import _arguments as arguments
from orca.learn._output_folder import check_folder
from orca.learn.pytorch.callbacks import _reporter
from orca.learn.pytorch.callbacks._reporter import Listener, Reporter, Run

__all__ = ["TensorBoardCallback"]

_DEFAULT_FOLDER = "runs"  # SummaryWriter makes a folder in it when it is given none.
# A remote file is written anew each time.
_UPLOAD_SECONDS = 10.0


class TensorBoardCallback(Reporter):
    """Writes the statistics, over all workers, from the driver.

    Args:
        log_dir: On the driver, or remote. By default, a new folder under `runs`.
        freq: "epoch" charts by epoch. "batch", or a number of steps, charts by step.
        **writer_kw: For torch's `SummaryWriter`.
    """

    def __init__(
        self,
        log_dir: str | os.PathLike[str] | None = None,
        freq: str | int = "epoch",
        **writer_kw: Any,
    ) -> None:
        super().__init__()
        _reporter.require(self, "tensorboard")
        if isinstance(freq, str):
            self._every = int(arguments.choice("freq", freq, ("epoch", "batch")) == "batch")
        else:
            self._every = arguments.count("freq", freq)
        self.log_dir, self.freq, self._writer_kw = log_dir, freq, writer_kw

    def after_train_iter(self, runner: TorchRunner) -> None:
        if self.every_n_iter(runner, self._every):
            self._tell(runner, ("step", runner.global_step, runner._pass.step_totals()))

    def after_train_epoch(self, runner: TorchRunner) -> None:
        values = _reporter.scalars(runner.epoch_stats)
        if self._every:  # an epoch's mean would be a step's value in the same chart
            values = {name: value for name, value in values.items() if name.startswith("val_")}
        self._tell(runner, ("epoch", runner.global_step if self._every else runner.epochs, values))

    @contextmanager
    def _listening(self, run: Run) -> Iterator[Listener]:
        from torch.utils.tensorboard import SummaryWriter  # only now, since it is optional

        target = None if self.log_dir is None else storage.resolve(self.log_dir)
        with ExitStack() as stack:
            folder, uploaded = target and target.path, -_UPLOAD_SECONDS
            check_folder(target or storage.resolve(_DEFAULT_FOLDER))
            if is_remote := target is not None and not target.is_local:
                folder = stack.enter_context(tempfile.TemporaryDirectory())
                stack.callback(put_local_file_to_remote, folder, str(target))
            writer = stack.enter_context(SummaryWriter(folder, **self._writer_kw))

            def write(step: int, values: dict[str, float]) -> None:
                nonlocal uploaded
                for name, value in values.items():
                    writer.add_scalar(name, value, step)
                writer.flush()
                if is_remote and time.monotonic() > uploaded + _UPLOAD_SECONDS:
                    put_local_file_to_remote(writer.log_dir, str(target))
                    uploaded = time.monotonic()

            yield _reporter.once_each(write)
