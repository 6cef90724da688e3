"""Runs the user's Keras callbacks on a worker, and forwards the files that they write.

Most callbacks run on every worker. The stock ones that write files or print run only on rank 0.
Those write into a temporary folder, from which the files are sent to the driver.
"""

import shutil
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from learn.distributed.channel import Channel, File
from learn.errors import ArgumentError
from learn.tf2.adapters.library import is_a, is_stock, keras_of, library_of
from learn.tf2.monitors import Monitor
from learn.tf2.strategy import Strategy

# The stock callbacks that write files, each with the attribute that holds its path.
_PATH_ATTRIBUTES = {
    "ModelCheckpoint": "filepath",
    "CSVLogger": "filename",
    "TensorBoard": "log_dir",
}
_RANK_ZERO_ONLY = (*_PATH_ATTRIBUTES, "ProgbarLogger", "RemoteMonitor")
_BATCH_HOOKS = tuple(
    f"on_{kind}batch_{moment}" for kind in ("", "train_", "test_") for moment in ("begin", "end")
)
# Within an epoch, log files are sent no more often than this, because the driver has to rewrite a
# remote file to append to it.
_LOG_INTERVAL_SECONDS = 10.0


def path_attribute(callback: Any) -> str | None:
    """Returns the attribute that says where the callback writes, or None if it writes no files."""
    return next((a for name, a in _PATH_ATTRIBUTES.items() if is_a(callback, name)), None)


def split_path(callback: Any, path: str) -> tuple[str, str]:
    """Splits a callback's path into the folder that holds all its files, and the rest.

    The folder keeps its last slash. For a ModelCheckpoint, it ends before the first format field,
    such as `{epoch}`.
    """
    if is_a(callback, "TensorBoard"):
        return f"{path.removesuffix('/')}/", ""
    if not is_a(callback, "ModelCheckpoint"):
        return path[: path.rfind("/") + 1], path[path.rfind("/") + 1 :]
    before_fields = path.replace("{{", "..").partition("{")[0]
    end = before_fields.rfind("/") + 1
    return path[:end].format(), path[end:]


class CallbackList:
    """The callbacks that run on this worker during one call. It must be closed afterwards.

    Attributes:
        hooks: Keras's own `CallbackList`, on which the loop calls the hooks.
        has_batch_hooks: Whether any callback here has a batch hook. If not, the loop skips those.
        may_stop_mid_epoch: Whether a callback on any worker could set `stop_training` after a
            step. The workers then have to vote after each step.
        monitors: The names that the callbacks of all ranks read from the logs.
        by_name: The callbacks, under names that are the same on every worker.
    """

    def __init__(
        self,
        callbacks: Sequence[Any],
        model: Any,
        strategy: Strategy,
        channel: Channel,
        **params: Any,
    ) -> None:
        keras, rank = keras_of(model), strategy.worker_info.rank
        callbacks = strategy.filter_callbacks(callbacks)
        for callback in callbacks:
            if library_of(callback) is not keras:
                raise ArgumentError(
                    f"The callback {type(callback).__name__} and the model come from different "
                    f"versions of Keras. Take the callback from {keras.__name__}.callbacks. If the "
                    "program was written for Keras 2, set TF_USE_LEGACY_KERAS=1 and take both "
                    "from tensorflow.keras."
                )
        on_all_ranks = [callback for callback in callbacks if not is_a(callback, *_RANK_ZERO_ONLY)]
        local = on_all_ranks if rank else list(callbacks)
        self.may_stop_mid_epoch = any(map(_has_batch_hooks, on_all_ranks))
        self.has_batch_hooks = any(map(_has_batch_hooks, local))
        self._checkpoints = [callback for callback in local if is_a(callback, "ModelCheckpoint")]
        self._files = _FileForwarder(channel)
        for callback in local:
            self._files.redirect(callback)
            if rank and is_stock(type(callback)) and hasattr(callback, "verbose"):
                callback.verbose = 0

        self.monitors: list[Monitor] = []
        in_order = []
        for index, callback in enumerate(callbacks):
            is_local = any(callback is other for other in local)
            if Monitor.applies_to(callback):
                self.monitors.append(Monitor(callback, callbacks[:index]))
                in_order += [self.monitors[-1].hook()] if is_local else []
            in_order += [callback] if is_local else []

        # This callback comes last, so that it sees what the others add to the logs.
        recorder = keras.callbacks.LambdaCallback(on_epoch_end=self._record_logs)
        self._epoch_logs: dict[str, Any] = {}
        self.hooks = keras.callbacks.CallbackList(
            [*in_order, recorder], add_history=True, model=model, **params
        )
        self.by_name = {"History": self.hooks._history} | {
            f"{type(callback).__name__} {index}": callback
            for index, callback in enumerate(callbacks)
            if any(callback is other for other in local)
        }

    def on_epoch_end(self, epoch: int, logs: dict[str, Any]) -> dict[str, Any]:
        """Runs the hook, and returns the logs with what it has added, such as the learning rate."""
        self.hooks.on_epoch_end(epoch, logs)
        self.send_files()
        return self._epoch_logs

    def _record_logs(self, epoch: int, logs: dict[str, Any]) -> None:
        self._epoch_logs = dict(logs)

    def save_only_if(self, condition: Callable[[], bool]) -> None:
        """Makes each ModelCheckpoint skip a save unless the condition holds at that moment."""

        def save_if_allowed(save: Callable[..., None], *args: Any, **kwargs: Any) -> None:
            if condition():
                save(*args, **kwargs)

        for callback in self._checkpoints:  # Keras has no public hook for this.
            callback._save_model = partial(save_if_allowed, callback._save_model)

    def checkpoint_bests(self) -> list[Any]:
        """Returns the best monitored value of each ModelCheckpoint."""
        return [getattr(callback, "best", None) for callback in self._checkpoints]

    def read_csv_logs(self) -> dict[str, bytes]:
        """Returns what each CSVLogger has written during this call, by the callback's name."""
        paths = {name: Path(logger.filename) for name, logger in self._csv_loggers().items()}
        return {name: path.read_bytes() for name, path in paths.items() if path.exists()}

    def restore_csv_logs(self, contents: dict[str, bytes]) -> None:
        """Makes each CSVLogger append to the content that `read_csv_logs` returned earlier."""
        for name, logger in self._csv_loggers().items():
            if contents.get(name):
                self._files.restore_csv(Path(logger.filename), contents[name])
                logger.append = True

    def _csv_loggers(self) -> dict[str, Any]:
        return {name: c for name, c in self.by_name.items() if is_a(c, "CSVLogger")}

    def send_files(self, *, between_steps: bool = False) -> None:
        """Sends the driver what the callbacks have written. Between steps, log files may wait."""
        self._files.send(between_steps=between_steps)

    def close(self) -> None:
        self._files.close()


def _has_batch_hooks(callback: Any) -> bool:
    """Returns whether the callback overrides a batch hook, in its class or as an attribute."""
    base = keras_of(callback).callbacks.Callback
    hooks = ((getattr(callback, name), getattr(base, name)) for name in _BATCH_HOOKS)
    return any(getattr(hook, "__func__", hook) is not default for hook, default in hooks)


class _FileForwarder:
    """Points callbacks at temporary folders, and sends the files that appear there to the driver.

    A model file is sent whole and then deleted. Of a CSV or TensorBoard log, which keeps growing,
    only the new bytes are sent.
    """

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._user_folders: dict[Path, str] = {}  # by the temporary folder that stands for each
        # For each CSV file, whether the user asked to append to a file from before this call.
        self._csv_appends: dict[Path, bool] = {}
        self._sent_bytes: dict[Path, int] = {}  # of each log file
        self._logs_due_at = 0.0

    def redirect(self, callback: Any) -> None:
        """Changes the callback's path to one in a new temporary folder, if it writes files."""
        if (attribute := path_attribute(callback)) is None:
            return
        # The user's folder is left out of the new path, since TensorFlow may read it as a glob.
        user_folder, rest = split_path(callback, str(getattr(callback, attribute)))
        folder = Path(tempfile.mkdtemp(prefix="orca-"))
        self._user_folders[folder] = user_folder
        setattr(callback, attribute, str(folder / rest))
        if is_a(callback, "CSVLogger"):
            self._csv_appends[folder / rest] = callback.append

    def restore_csv(self, path: Path, content: bytes) -> None:
        """Puts back a CSV file's content from a snapshot.

        Unless the user asked to append, the file is then sent whole. That removes any rows which
        the driver received after the snapshot was taken.
        """
        path.write_bytes(content)
        self._sent_bytes[path] = len(content) if self._csv_appends[path] else 0

    def send(self, *, between_steps: bool) -> None:
        with_logs = not between_steps or time.monotonic() >= self._logs_due_at
        if with_logs:
            self._logs_due_at = time.monotonic() + _LOG_INTERVAL_SECONDS
        for folder, user_folder in self._user_folders.items():
            model_files = []
            # The index of a TensorFlow checkpoint goes last, so that it never names a missing file.
            paths = sorted(folder.rglob("*"), key=lambda path: (path.name == "checkpoint", path))
            for path in filter(Path.is_file, paths):
                destination = f"{user_folder}{path.relative_to(folder)}"
                if path not in self._csv_appends and ".tfevents." not in path.name:
                    model_files.append(File(destination, path.read_bytes()))
                    path.unlink()
                elif with_logs:
                    self._send_new_bytes(path, destination)
            if model_files:
                self._channel.send(replace(model_files[0], companions=tuple(model_files[1:])))

    def _send_new_bytes(self, path: Path, destination: str) -> None:
        offset = self._sent_bytes.get(path, 0)
        with path.open("rb") as file:
            file.seek(offset)
            new_bytes = file.read()
        if new_bytes:
            append = offset > 0 or self._csv_appends.get(path, False)
            self._channel.send(File(destination, new_bytes, append=append))
            self._sent_bytes[path] = offset + len(new_bytes)

    def close(self) -> None:
        for folder in self._user_folders:
            shutil.rmtree(folder, ignore_errors=True)
