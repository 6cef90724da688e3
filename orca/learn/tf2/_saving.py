"""The half of the Keras estimator that saves and loads, in Keras's file formats and our own."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, cast

from learn.state.snapshot import Snapshot
from learn.tf2.runner import TFRunner
from learn.tf2.saving import checkpoint as checkpoints
from learn.tf2.saving import description, keras_files
from learn.tf2.spec import registered_objects
from orca.data import storage
from orca.learn import _arguments as arguments
from orca.learn._estimator import BaseEstimator
from orca.learn._recovery import loaded_settings
from orca.learn._spec import EstimatorSpec
from orca.learn.tf2 import _files

Path = str | os.PathLike[str]


class SavingEstimator(BaseEstimator):
    def save(
        self,
        filepath: Path,
        overwrite: bool = True,
        include_optimizer: bool = True,
        save_format: str | None = None,
        signatures: Any = None,
        options: Any = None,
    ) -> None:
        """Writes the whole model for `load` or plain Keras. A failure leaves the old one whole.

        A name ending in `.keras` or `.h5` gives that file. Any other gives a folder: a SavedModel
        from tf_keras, which alone takes `signatures` and `options`, or an unzipped `.keras`.
        """
        path, snapshot = storage.resolve(filepath), self._trainer.snapshot_with_state()
        suffix = _files.model_suffix(path, save_format)
        kept = snapshot if include_optimizer else checkpoints.weights_of(snapshot)
        files = keras_files.model_files(
            self._runner(kept).model,
            suffix,
            include_optimizer=arguments.flag("include_optimizer", include_optimizer),
            signatures=signatures,
            options=options,
        )
        _files.write(
            path, keras_files.with_record(files, checkpoints.to_record(kept)), overwrite=overwrite
        )

    def load(
        self,
        filepath: Path,
        custom_objects: Mapping[str, Any] | None = None,
        compile: bool = True,
        options: Any = None,
        *,
        trusted: bool = False,
    ) -> None:
        """Takes the model from a file, in place of any creator's. A failure changes nothing.

        Args:
            trusted: Allows a file that runs code of its own choice, such as a Lambda layer or a
                SavedModel.
        """
        path = storage.resolve(filepath)
        saved = keras_files.SavedModel(
            source=path.redacted,
            files=_files.read(path),
            custom_objects=custom_objects,
            compile=arguments.flag("compile", compile),
            options=options,
            trusted=arguments.trust(trusted),
        )
        spec = self._trainer.spec
        model_spec = replace(spec.model_spec, saved=saved, registered=registered_objects())
        spec = spec.with_model_spec(model_spec)
        recorded = self._recorded(saved.files, saved.source) or Snapshot(seed=self.seed)
        recorded = recorded if compile else checkpoints.weights_of(recorded)
        loaded = spec.factory.build_alone(recorded, predict_only=False).snapshot()
        self._load(replace(loaded, metadata=recorded.metadata), saved.source, spec)

    def save_weights(
        self,
        filepath: Path,
        overwrite: bool = True,
        save_format: str | None = None,
        options: Any = None,
    ) -> None:
        """Writes Keras's weights file, with the optimizer's state and the epoch.

        From tf_keras, a name that does not end in `.h5` is a TensorFlow checkpoint's prefix.
        """
        path, snapshot = storage.resolve(filepath), self._trainer.snapshot_with_state()
        is_h5 = _files.model_suffix(path, save_format) == ".h5"
        name = f"{path.name}.h5" if is_h5 and path.suffix != ".h5" else path.name
        files = keras_files.weight_files(self._runner(snapshot).model, name, options=options)
        files = keras_files.with_record(files, checkpoints.to_record(snapshot))
        _files.write(path, files, overwrite=overwrite, as_latest=not is_h5)

    def load_weights(
        self,
        filepath: Path,
        by_name: bool = False,
        skip_mismatch: bool = False,
        options: Any = None,
        *,
        sample_input: Any = None,
    ) -> None:
        """Reads what `save_weights` or plain Keras wrote. A failure changes nothing.

        With `by_name` or `skip_mismatch` it takes only weights, and training goes on as it was.
        From a file of `save_checkpoint`'s it takes only the weights, and training starts anew.

        Args:
            sample_input: Builds a model that has no weights yet, for a file of plain Keras's.
        """
        path = storage.resolve(filepath)
        files, source = _files.read(path, weights=True), path.redacted
        if checkpoints.is_checkpoint(content := files.get("", b"")):
            saved = checkpoints.from_file(content, source, self.seed, trusted=False)
            weights = checkpoints.weights_of(saved).state
            self._trainer.restore(Snapshot(seed=self.seed, state=weights, metadata=saved.metadata))
            return
        is_partial = by_name or skip_mismatch
        recorded = None if is_partial else self._recorded(files, source)
        base = recorded or self._trainer.snapshot_with_state()
        if recorded is not None or self._trainer.load_conflict is not None:
            base = checkpoints.weights_of(base)
        runner = self._runner(base)
        if sample_input is not None and not runner.model.built:
            runner.build(sample_input)
        with keras_files.reading(source):
            keras_files.load_weights(
                runner.model, files, by_name=by_name, skip_mismatch=skip_mismatch, options=options
            )
        loaded = runner.snapshot()
        if is_partial:  # Keras 3 has also read the optimizer's variables that fit
            self._trainer.restore(checkpoints.with_optimizers_of(base, loaded), partly_from=files)
            return
        if recorded is not None:
            # A rate that a creator scales by hvd.size() is another here than on the workers.
            ignored = ("rates",) if self._trainer.spec.factory.uses_horovod else ()
            loaded = checkpoints.merge_record(recorded, loaded, source, ignored)
        self._load(loaded, source)

    def save_checkpoint(self, checkpoint: Path) -> Path:
        """Writes all that training continues from, for any model, and gives the path."""
        self._trainer.save(checkpoint)
        return checkpoint

    def load_checkpoint(
        self, checkpoint: Path, *, sample_input: Any = None, trusted: bool = False
    ) -> None:
        """Reads what `save_checkpoint` wrote into the creator's model. A failure changes nothing.

        Args:
            sample_input: Builds a model that has no weights yet, for a checkpoint of BigDL Orca's.
            trusted: Allows such a checkpoint, which is a pickle. Only its weights are taken.
        """
        source, trusted = storage.resolve(checkpoint).redacted, arguments.trust(trusted)
        content = storage.read(checkpoint)
        snapshot = checkpoints.from_file(content, source, self.seed, trusted=trusted)
        state = checkpoints.state_of(snapshot)
        if sample_input is not None and not state.builds:
            runner = self._runner(Snapshot(seed=self.seed))
            runner.build(sample_input)
            state = replace(state, builds=runner.state.steps.builds)
            snapshot = replace(snapshot, state=checkpoints.pack(state))
        self._load(snapshot, source)

    @staticmethod
    def latest_checkpoint(checkpoint_dir: Path) -> str | None:
        """The newest prefix in the folder for `load_weights`, else its `last.ckpt`, else None."""
        return _files.latest(storage.resolve(checkpoint_dir))

    def _load(self, snapshot: Snapshot, source: str, spec: EstimatorSpec | None = None) -> None:
        """Restores the snapshot, and works out whether `fit` may train on with its optimizer."""
        runner, state = self._trainer.restore(snapshot, spec), checkpoints.state_of(snapshot)
        if not any(optimizer.trains for optimizer in state.optimizers):
            return
        # Of an optimizer's settings, a file replaces only the rate. `load` replaces the creator.
        own = {} if spec else self._runner(Snapshot(seed=self.seed)).state.progress.origin
        self._trainer.load_conflict = loaded_settings.conflict(
            source,
            _rates(state.origin),
            _rates(own),
            has_ended_schedule=description.has_ended_schedule(runner),
            rate_factor=self._trainer.horovod_size(),
            warm_start="load_weights(path, skip_mismatch=True)",
        )

    def _runner(self, snapshot: Snapshot) -> TFRunner:
        return cast(TFRunner, self._trainer.spec.factory.build_alone(snapshot, predict_only=False))

    def _recorded(self, files: keras_files.Files, source: str) -> Snapshot | None:
        with keras_files.reading(source):
            record = keras_files.record_of(files)
        if record is None:
            return None
        return checkpoints.from_file(record, source, self.seed, trusted=False)


def _rates(origin: Mapping[str, Any]) -> dict[str, Any]:
    return {
        "the learning rate" + (f" of optimizer {number}" if number else ""): rate or "a schedule"
        for number, rate in enumerate(origin.get("rates", ()))
    }
