"""The methods of the Keras estimator that save and load, in Keras's formats and in orca's."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, cast

from learn.data.preprocessor import FittedPreprocessor
from learn.state.snapshot import Snapshot
from learn.tf2.runner import TFRunner
from learn.tf2.saving import checkpoint as checkpoints
from learn.tf2.saving import description, keras_files
from learn.tf2.spec import registered_objects
from orca.data import storage
from orca.learn import _arguments as arguments
from orca.learn._estimator import BaseEstimator
from orca.learn._loading import spec_after_loading
from orca.learn._recovery import loaded_settings
from orca.learn._recovery.last_fit import inputs_in
from orca.learn._spec import EstimatorSpec
from orca.learn.tf2 import _files
from ray_context.tracebacks import short_tracebacks

Path = str | os.PathLike[str]


@short_tracebacks
class SavingEstimator(BaseEstimator):
    """The base class of the Keras `Estimator`, which holds its methods for saving and loading."""

    def save(
        self,
        filepath: Path,
        overwrite: bool = True,
        include_optimizer: bool = True,
        save_format: str | None = None,
        signatures: Any = None,
        options: Any = None,
    ) -> None:
        """Saves the whole model, for `load` or plain Keras. A failure leaves any old file intact.

        The file also holds the progress of training, the preprocessor and the columns of the last
        fit. Plain Keras ignores those.

        Args:
            filepath: A path on the driver, or an address on a remote store. One that ends in
                `.keras` or `.h5` becomes a file in that format. Any other becomes a folder: a
                SavedModel for tf_keras, or an unzipped `.keras` for Keras 3.
            overwrite: Whether to replace a file that exists. With False, that is an error.
            include_optimizer: Whether to save the optimizer's state too.
            save_format: "keras", "h5", or "tf" for a folder. By default, the path decides.
            signatures: The signatures of a tf_keras SavedModel. Other formats refuse it.
            options: The `tf.saved_model.SaveOptions` of a tf_keras SavedModel. Other formats refuse
                it.
        """
        path, snapshot = storage.resolve(filepath), self._trainer.snapshot_with_state()
        suffix = _files.model_suffix(path, save_format)
        saved = snapshot if include_optimizer else checkpoints.weights_of(snapshot)
        files = keras_files.model_files(
            self._runner(saved).model,
            suffix,
            include_optimizer=arguments.flag("include_optimizer", include_optimizer),
            signatures=signatures,
            options=options,
        )
        _files.write(path, self._with_record(files, saved), overwrite=overwrite)

    def load(
        self,
        filepath: Path,
        custom_objects: Mapping[str, Any] | None = None,
        compile: bool = True,
        options: Any = None,
        *,
        trusted: bool = False,
    ) -> None:
        """Loads a whole model, which replaces any `model_creator`. A failure changes nothing.

        If the file has a preprocessor, it replaces the estimator's. A file without one is refused
        by an estimator that was given a `TabularPreprocessor`.

        Args:
            filepath: A file or folder that `save` or plain Keras wrote.
            custom_objects: Your own classes and functions that the model uses, by name.
            compile: Whether to restore the loss, the metrics and the optimizer too.
            options: The `tf.saved_model.LoadOptions` for a SavedModel.
            trusted: Whether the file may run code when it is loaded. A SavedModel, a Lambda layer
                and a preprocessor that is a function all need this.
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
        record, preprocessor = self._read_record(saved.files, saved.source, saved.trusted)
        spec = spec_after_loading(
            self._trainer, saved.source, preprocessor, record, replaces_model=True
        )
        model_spec = replace(spec.model_spec, saved=saved, registered=registered_objects())
        spec = spec.with_model_spec(model_spec)
        record = record or Snapshot(seed=self.seed)
        record = record if compile else checkpoints.weights_of(record)
        loaded = spec.factory.build_single_process(record).snapshot()
        self._load(replace(loaded, metadata=record.metadata), saved.source, spec, has_creator=False)

    def save_weights(
        self,
        filepath: Path,
        overwrite: bool = True,
        save_format: str | None = None,
        options: Any = None,
    ) -> None:
        """Saves the weights in Keras's format. A failure leaves any old file intact.

        The file also holds the optimizer's state, the progress of training and the preprocessor.

        Args:
            filepath: A path on the driver, or an address on a remote store. For tf_keras, one that
                does not end in `.h5` is the prefix of a TensorFlow checkpoint.
            overwrite: Whether to replace a file that exists. With False, that is an error.
            save_format: "h5", or "tf" for a TensorFlow checkpoint. By default, the path decides.
            options: The `tf.train.CheckpointOptions` for a TensorFlow checkpoint.
        """
        path, snapshot = storage.resolve(filepath), self._trainer.snapshot_with_state()
        is_h5 = _files.model_suffix(path, save_format) == ".h5"
        name = f"{path.name}.h5" if is_h5 and path.suffix != ".h5" else path.name
        files = keras_files.weight_files(self._runner(snapshot).model, name, options=options)
        _files.write(
            path, self._with_record(files, snapshot), overwrite=overwrite, as_latest=not is_h5
        )

    def load_weights(
        self,
        filepath: Path,
        by_name: bool = False,
        skip_mismatch: bool = False,
        options: Any = None,
        *,
        sample_input: Any = None,
        trusted: bool = False,
    ) -> None:
        """Loads weights into the creator's model. A failure changes nothing.

        Training continues from a file of `save_weights`, with its optimizer state and its epoch.
        From a file of `save_checkpoint`, training starts again at the first epoch. With `by_name`
        or `skip_mismatch`, the estimator keeps its own optimizer state and epoch. If the file has a
        preprocessor, it replaces the estimator's.

        Args:
            filepath: A file that `save_weights`, `save_checkpoint` or plain Keras wrote.
            by_name: Whether to match the layers by their names, as Keras does for HDF5 files.
            skip_mismatch: Whether to skip the layers whose weights do not fit.
            options: The `tf.train.CheckpointOptions` for a TensorFlow checkpoint.
            sample_input: An input with which to build a model that has no weights yet. Only a file
                from plain Keras needs it.
            trusted: Whether the file may hold a preprocessor that is a function. Loading one runs
                its code.
        """
        path = storage.resolve(filepath)
        files, source = _files.read(path, weights=True), path.redacted
        trainer, trusted = self._trainer, arguments.trust(trusted)
        if checkpoints.is_checkpoint(content := files.get("", b"")):
            saved = checkpoints.from_file(content, source, self.seed, trusted=False)
            preprocessor = checkpoints.preprocessor_in(content, source, trusted=trusted)
            spec = spec_after_loading(trainer, source, preprocessor, saved)
            weights = checkpoints.weights_of(saved).state
            trainer.restore(Snapshot(seed=self.seed, state=weights, metadata=saved.metadata), spec)
            return
        is_partial = by_name or skip_mismatch
        record, preprocessor = self._read_record(files, source, trusted)
        spec = spec_after_loading(trainer, source, preprocessor, record, is_partial=is_partial)
        inputs = inputs_in(record.metadata) if record and preprocessor else {}
        if is_partial or record is None or record.state is None:
            record = None  # There is no training to continue.
        base = record or trainer.snapshot_for(spec)
        if record is not None or trainer.load_conflict is not None:
            base = checkpoints.weights_of(base)
        runner = self._runner(base, spec)
        if sample_input is not None and not runner.model.built:
            runner.build(sample_input)
        with keras_files.reading(source):
            keras_files.load_weights(
                runner.model, files, by_name=by_name, skip_mismatch=skip_mismatch, options=options
            )
        loaded = replace(runner.snapshot(), metadata=inputs)
        if is_partial:  # Keras 3 has also loaded the optimizer variables that fit. Undo that.
            trainer.restore(checkpoints.with_optimizers_of(base, loaded), spec, partly_from=files)
            return
        if record is not None:
            # A learning rate that the creator scales by hvd.size() differs between the driver and
            # the workers, so it cannot be compared.
            ignored = ("rates",) if spec.factory.uses_horovod else ()
            loaded = checkpoints.merge_record(record, loaded, source, ignored)
        self._load(loaded, source, spec)

    def save_checkpoint(self, checkpoint: Path) -> Path:
        """Saves all that training needs to continue, in a format that works for any model.

        Args:
            checkpoint: A path on the driver, or an address on a remote store.

        Returns:
            The path that was given.
        """
        self._trainer.save(checkpoint)
        return checkpoint

    def load_checkpoint(
        self, checkpoint: Path, *, sample_input: Any = None, trusted: bool = False
    ) -> None:
        """Loads a checkpoint into the creator's model. A failure changes nothing.

        If the file has a preprocessor, it replaces the estimator's.

        Args:
            checkpoint: A file that `save_checkpoint` wrote, such as the `last.ckpt` in a
                `model_dir`.
            sample_input: An input with which to build a model that has no weights yet. Only a
                checkpoint from BigDL Orca needs it.
            trusted: Whether the file may run code when it is loaded. A preprocessor that is a
                function needs this. So does a checkpoint from BigDL Orca, of which only the weights
                are loaded.
        """
        source, trusted = storage.resolve(checkpoint).redacted, arguments.trust(trusted)
        content = storage.read(checkpoint)
        snapshot = checkpoints.from_file(content, source, self.seed, trusted=trusted)
        preprocessor = checkpoints.preprocessor_in(content, source, trusted=trusted)
        spec = spec_after_loading(self._trainer, source, preprocessor, snapshot)
        state = checkpoints.state_of(snapshot)
        if sample_input is not None and not state.builds:
            runner = self._runner(Snapshot(seed=self.seed), spec)
            runner.build(sample_input)
            state = replace(state, builds=runner.state.steps.builds)
            snapshot = replace(snapshot, state=checkpoints.pack(state))
        self._load(snapshot, source, spec)

    @staticmethod
    def latest_checkpoint(checkpoint_dir: Path) -> str | None:
        """Returns the path of the newest checkpoint in a folder, or None if it has none.

        Args:
            checkpoint_dir: The folder. Its newest checkpoint is the last prefix that `save_weights`
                wrote there, or else its `last.ckpt`.
        """
        return _files.latest(storage.resolve(checkpoint_dir))

    def _load(
        self, snapshot: Snapshot, source: str, spec: EstimatorSpec, *, has_creator: bool = True
    ) -> None:
        """Restores the snapshot, and records any reason why `fit` must not use its optimizer."""
        runner, state = self._trainer.restore(snapshot, spec), checkpoints.state_of(snapshot)
        if not any(optimizer.trains for optimizer in state.optimizers):
            return
        # The learning rate is the only optimizer setting that a file overrides, so only that is
        # compared. After `load`, there is no creator to compare it with.
        creator_origin = (
            self._runner(Snapshot(seed=self.seed)).state.progress.origin if has_creator else {}
        )
        self._trainer.load_conflict = loaded_settings.conflict(
            source,
            _rates(state.origin),
            _rates(creator_origin),
            has_ended_schedule=description.has_ended_schedule(runner),
            rate_factor=self._trainer.horovod_size(),
            warm_start="load_weights(path, skip_mismatch=True)",
        )

    def _runner(self, snapshot: Snapshot, spec: EstimatorSpec | None = None) -> TFRunner:
        """Builds the model of `spec` on the driver, or the estimator's, in the snapshot's state."""
        return cast(TFRunner, (spec or self._trainer.spec).factory.build_single_process(snapshot))

    def _with_record(self, files: keras_files.Files, snapshot: Snapshot) -> keras_files.Files:
        fitted = self._trainer.spec.fitted
        record = checkpoints.to_record(snapshot, fitted)
        return keras_files.with_record(files, record, has_preprocessor=fitted is not None)

    def _read_record(
        self, files: keras_files.Files, source: str, trusted: bool
    ) -> tuple[Snapshot | None, FittedPreprocessor | None]:
        """Returns the progress and the preprocessor that orca added to Keras's files, if any."""
        with keras_files.reading(source):
            content = keras_files.record_of(files, source)
        if content is None:
            return None, None
        record = checkpoints.from_file(content, source, self.seed, trusted=False)
        return record, checkpoints.preprocessor_in(content, source, trusted=trusted)


def _rates(origin: Mapping[str, Any]) -> dict[str, Any]:
    """Returns each optimizer's first learning rate, under the name that an error gives it."""
    return {
        "the learning rate" + (f" of optimizer {number}" if number else ""): rate or "a schedule"
        for number, rate in enumerate(origin.get("rates", ()))
    }
