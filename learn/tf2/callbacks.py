"""Runs Keras callbacks on every worker, except those that write, which run once for the driver."""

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
from learn.tf2.adapters.library import is_stock, keras_of, library_of

# The stock callbacks that write files, and the attribute that says where.
_PATHS = {"ModelCheckpoint": "filepath", "CSVLogger": "filename", "TensorBoard": "log_dir"}
_ONCE = (*_PATHS, "ProgbarLogger", "RemoteMonitor")
_BATCH_HOOKS = tuple(
    f"on_{kind}batch_{moment}" for kind in ("", "train_", "test_") for moment in ("begin", "end")
)
# Between steps, logs are sent no more often than this: a remote one is written anew each time.
_LOG_SECONDS = 10.0


def is_a(callback: Any, *stock_names: str) -> bool:
    return any(is_stock(kind) and kind.__name__ in stock_names for kind in type(callback).__mro__)


def path_attribute(callback: Any) -> str | None:
    return next((attribute for name, attribute in _PATHS.items() if is_a(callback, name)), None)


def split_path(callback: Any, path: str) -> tuple[str, str]:
    """The folder, with its last slash, that holds all that it writes; and the rest of its path."""
    if is_a(callback, "TensorBoard"):
        return f"{path.removesuffix('/')}/", ""
    if not is_a(callback, "ModelCheckpoint"):
        return path[: path.rfind("/") + 1], path[path.rfind("/") + 1 :]
    fixed = path.replace("{{", "..").partition("{")[0]  # up to a field, such as {epoch}
    end = fixed.rfind("/") + 1
    return path[:end].format(), path[end:]


class Callbacks:
    """One call's. `keras` is Keras's own CallbackList."""

    def __init__(
        self, callbacks: Sequence[Any], model: Any, rank: int, channel: Channel, **params: Any
    ) -> None:
        library = keras_of(model)
        for callback in callbacks:
            if library_of(callback) is not library:
                raise ArgumentError(
                    f"The callback {type(callback).__name__} is from the other Keras than the "
                    f"model. Take it from {library.__name__}.callbacks."
                )
        # Decided from the whole list, so that all workers agree on whether to vote at each step.
        self.may_stop_at_a_step = any(
            _has_batch_hooks(callback) and not is_a(callback, *_ONCE) for callback in callbacks
        )
        own = [callback for callback in callbacks if not (rank and is_a(callback, *_ONCE))]
        self.watch_steps = any(map(_has_batch_hooks, own))
        self.checkpoints = [callback for callback in own if is_a(callback, "ModelCheckpoint")]
        self._outbox = _Outbox(channel)
        for callback in own:
            self._outbox.redirect(callback)
            if rank and is_stock(type(callback)) and hasattr(callback, "verbose"):
                callback.verbose = 0
        # Last, to see what the others add to the logs, such as the learning rate.
        own.append(library.callbacks.LambdaCallback(on_epoch_end=self._keep_logs))
        self.keras = library.callbacks.CallbackList(own, add_history=True, model=model, **params)
        self._epoch_logs: dict[str, Any] = {}
        # By names that are the same on every worker, though rank 0 has more of them.
        self.by_name = {"History": self.keras._history} | {
            f"{type(callback).__name__} {number}": callback
            for number, callback in enumerate(callbacks)
            if any(callback is kept for kept in own)
        }

    def save_only_if(self, condition: Callable[[], bool]) -> None:
        """Makes each ModelCheckpoint ask before it saves. Keras has no public hook for that."""

        def guarded(save: Callable[..., None], *args: Any, **kwargs: Any) -> None:
            if condition():
                save(*args, **kwargs)

        for callback in self.checkpoints:
            callback._save_model = partial(guarded, callback._save_model)

    def tables(self) -> dict[str, bytes]:
        """What each CSVLogger has written in this call."""
        paths = {name: Path(logger.filename) for name, logger in self._loggers().items()}
        return {name: path.read_bytes() for name, path in paths.items() if path.exists()}

    def continue_tables(self, tables: dict[str, bytes]) -> None:
        for name, logger in self._loggers().items():
            if tables.get(name):
                self._outbox.refill(Path(logger.filename), tables[name])
                logger.append = True

    def _loggers(self) -> dict[str, Any]:
        return {name: c for name, c in self.by_name.items() if is_a(c, "CSVLogger")}

    def end_epoch(self, epoch: int, logs: dict[str, Any]) -> dict[str, Any]:
        """Gives the logs as the callbacks leave them."""
        self.keras.on_epoch_end(epoch, logs)
        self.send_files()
        return self._epoch_logs

    def _keep_logs(self, epoch: int, logs: dict[str, Any]) -> None:
        self._epoch_logs = dict(logs)

    def send_files(self, *, between_steps: bool = False) -> None:
        self._outbox.send(between_steps=between_steps)

    def close(self) -> None:
        self._outbox.close()


def _has_batch_hooks(callback: Any) -> bool:
    base = keras_of(callback).callbacks.Callback
    hooks = ((getattr(callback, name), getattr(base, name)) for name in _BATCH_HOOKS)
    return any(getattr(own, "__func__", own) is not default for own, default in hooks)


class _Outbox:
    """A folder for each callback that writes. What appears in it goes to the driver."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._targets: dict[Path, str] = {}  # the user's folder that each stands for
        self._tables: dict[Path, bool] = {}  # CSV files, and whether each continues an older one
        self._sent: dict[Path, int] = {}  # of files that grow, the bytes so far
        self._logs_due = 0.0

    def redirect(self, callback: Any) -> None:
        if (attribute := path_attribute(callback)) is None:
            return
        # The user's folder is never spelled here, where TensorFlow could take it for a pattern.
        target, rest = split_path(callback, str(getattr(callback, attribute)))
        folder = Path(tempfile.mkdtemp(prefix="orca-"))
        self._targets[folder] = target
        setattr(callback, attribute, str(folder / rest))
        if is_a(callback, "CSVLogger"):
            self._tables[folder / rest] = callback.append

    def refill(self, path: Path, content: bytes) -> None:
        """A table of this call's alone is then sent whole, which drops rows past the snapshot."""
        path.write_bytes(content)
        self._sent[path] = len(content) if self._tables[path] else 0

    def send(self, *, between_steps: bool) -> None:
        with_logs = not between_steps or time.monotonic() >= self._logs_due
        if with_logs:
            self._logs_due = time.monotonic() + _LOG_SECONDS
        for folder, target in self._targets.items():
            whole = []
            # A TensorFlow checkpoint's own index goes last, so that it never names a missing file.
            paths = sorted(folder.rglob("*"), key=lambda path: (path.name == "checkpoint", path))
            for path in filter(Path.is_file, paths):
                name = f"{target}{path.relative_to(folder)}"
                if path not in self._tables and ".tfevents." not in path.name:
                    whole.append(File(name, path.read_bytes()))
                    path.unlink()
                elif with_logs:
                    self._send_growth(path, name)
            if whole:
                self._channel.send(replace(whole[0], companions=tuple(whole[1:])))

    def _send_growth(self, path: Path, name: str) -> None:
        sent = self._sent.get(path, 0)
        with path.open("rb") as file:
            file.seek(sent)
            added = file.read()
        if added:
            self._channel.send(File(name, added, append=sent > 0 or self._tables.get(path, False)))
            self._sent[path] = sent + len(added)

    def close(self) -> None:
        for folder in self._targets:
            shutil.rmtree(folder, ignore_errors=True)
