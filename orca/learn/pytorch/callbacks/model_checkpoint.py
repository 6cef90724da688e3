"""A callback that saves the model periodically, in files that `load` reads."""

import os
import re
import string
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

from learn import metric_names
from learn.errors import ArgumentError, CheckpointError
from learn.pytorch.callbacks import ReadsStats
from learn.pytorch.runner_view import RunnerView
from learn.pytorch.saving import checkpoint
from orca.data import storage
from orca.learn import _arguments as arguments
from orca.learn._fit_request import FitContext
from orca.learn._output_folder import LAST_CHECKPOINT, check_folder
from orca.learn.pytorch.callbacks._on_driver import DriverCallback, Receiver, scalars

__all__ = ["ModelCheckpoint"]

_SUFFIX = ".ckpt"
_ARGUMENT = "A field of ModelCheckpoint's file name"

Path = str | os.PathLike[str]


class ModelCheckpoint(DriverCallback, ReadsStats):
    """Saves the model periodically, and as `last.ckpt` in the same folder when `fit` ends.

    For example, `"d/m-{epoch}"` gives `d/m-epoch=1.ckpt` and so on, and `d/last.ckpt`.

    Args:
        filepath: A path on the driver, or a remote one. Its last part may hold `{epoch}`, `{iter}`
            and, with `by_epoch`, any of the epoch's statistics, as in `{val_loss:.3f}`. If it is a
            folder, the files are named by `{epoch}` or `{iter}`.
        save_weights_only: Leaves out the state of the optimizers and the schedulers.
        by_epoch: Whether `interval` counts epochs or steps.
        interval: The epochs or steps between two files. -1 means every epoch, or with
            `by_epoch=False`, only `last.ckpt`.
    """

    def __init__(
        self,
        filepath: Path = "",
        save_weights_only: bool = False,
        by_epoch: bool = True,
        interval: int = -1,
    ) -> None:
        self.save_weights_only = arguments.flag("save_weights_only", save_weights_only)
        self.by_epoch = arguments.flag("by_epoch", by_epoch)
        self.interval = interval if interval == -1 else arguments.count("interval", interval)
        path = storage.resolve(filepath or os.curdir)
        if str(filepath).endswith("/") or storage.is_folder(path):
            path /= "{epoch}" if by_epoch else "{iter}"
        self._folder, self._name = path.parent, _with_field_names(path.name.removesuffix(_SUFFIX))
        if not by_epoch and (fields := self._stats_in_name()):
            raise ArgumentError(
                f"ModelCheckpoint cannot put {fields[0]!r} in its file name with by_epoch=False, "
                "because only an epoch has statistics. Use {epoch} and {iter}, or by_epoch=True."
            )

    @classmethod
    def get_latest_checkpoint(cls, dirname: Path) -> str:
        """Returns the path of `last.ckpt` in the folder."""
        path = storage.resolve(dirname) / LAST_CHECKPOINT
        if not storage.is_file(path):
            raise CheckpointError(
                f"{path.parent.redacted} holds no {LAST_CHECKPOINT}, which fit writes when it "
                "ends. Pass the model_dir=, or the ModelCheckpoint's folder, of a fit that has "
                "finished."
            )
        return str(path)

    def check_names(self, keys: Collection[str]) -> None:
        for field in self._stats_in_name():
            metric_names.require(field, keys, _ARGUMENT)

    def _stats_in_name(self) -> list[str]:
        fields = (field for _, field, _, _ in string.Formatter().parse(self._name))
        return [field for field in fields if field and field not in ("epoch", "iter")]

    def after_train_iter(self, runner: RunnerView) -> None:
        if not self.by_epoch and self.every_n_iter(runner, self.interval):
            self._save(runner, {"epoch": runner.epochs + 1})

    def after_train_epoch(self, runner: RunnerView) -> None:
        if self.by_epoch and self.every_n_epoch(runner, abs(self.interval)):
            stats = scalars(runner.epoch_stats)
            values = {
                field: stats[metric_names.require(field, stats, _ARGUMENT)]
                for field in self._stats_in_name()
            }
            self._save(runner, values | {"epoch": runner.epochs})

    def _save(self, runner: RunnerView, values: dict[str, Any]) -> None:
        values["iter"] = runner.global_step
        try:
            name = self._name.format_map(values)
        except ValueError as error:
            raise ArgumentError(
                f"ModelCheckpoint cannot fill in its file name: {error}. Use a format that suits "
                "the number, as in {epoch:02d} or {val_loss:.3f}."
            ) from None
        runner.save_checkpoint(str(self._folder / f"{name}{_SUFFIX}"), self.save_weights_only)

    @contextmanager
    def _open_on_driver(self, fit: FitContext) -> Iterator[Receiver]:
        first = fit.store.snapshot
        is_new_model = not (fit.request.resume or first.epoch or first.global_step)
        if is_new_model and self._folder_has_checkpoints():
            raise ArgumentError(
                f"{self._folder.redacted} holds checkpoints, which this new model would overwrite. "
                "Give another folder, or load one of them first to continue its training."
            )
        check_folder(self._folder)
        yield lambda _: None
        # The driver writes the last file, because any callback's after_run may change the weights.
        last = fit.store.snapshot
        last = checkpoint.weights_of(last) if self.save_weights_only else last
        storage.write(self._folder / LAST_CHECKPOINT, checkpoint.to_file(last, fit.spec.fitted))

    def _folder_has_checkpoints(self) -> bool:
        entries = storage.entries(self._folder) if storage.is_folder(self._folder) else []
        return any(entry.location.suffix == _SUFFIX for entry in entries)


def _with_field_names(name: str) -> str:
    """Puts each field's name before it, so that `m-{epoch:02d}` becomes `m-epoch={epoch:02d}`."""
    try:
        parts = list(string.Formatter().parse(name))
        if any(field is not None and not field.isidentifier() for _, field, _, _ in parts):
            raise ValueError("each pair of braces needs a name")
    except ValueError as error:
        raise ArgumentError(
            f"ModelCheckpoint cannot read the file name {name!r}: {error}. Write it like "
            "'model-{epoch}', and double any brace that belongs to the name."
        ) from None
    return "".join(
        re.sub("[{}]", r"\g<0>\g<0>", text)
        + ("" if field is None else f"{field}={{{field}:{spec}}}")
        for text, field, spec, _ in parts
    )
