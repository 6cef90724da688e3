"""The PyTorch estimator. It checks the user's arguments, and its `Trainer` does the work."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import nn

from learn import metric_names
from learn.data.columns import Transform
from learn.pytorch.adapters.operator import TrainingOperator
from learn.pytorch.callbacks import Callback
from learn.pytorch.metrics.collection import by_name
from learn.pytorch.metrics.meters import Stats
from learn.pytorch.options import Options
from learn.pytorch.saving import checkpoint, description
from learn.pytorch.saving.state_dicts import parts_of
from learn.pytorch.spec import TorchSpec
from learn.state.snapshot import Snapshot, StateHandle
from orca._ported import left_out
from orca._ported.keywords import accepts_old_keywords
from orca._ported.paths import old_names
from orca.data import storage
from orca.data._convert.selection import ColumnArguments
from orca.learn import _arguments as arguments
from orca.learn._estimator import BaseEstimator
from orca.learn._fit_request import FitRequest
from orca.learn._loading import spec_after_loading
from orca.learn._recovery import loaded_settings
from orca.learn._recovery.last_fit import OMITTED, Omitted, inputs_in
from orca.learn._spec import EstimatorSpec
from orca.learn._workers import WorkerSettings
from orca.learn.pytorch import _calls
from orca.learn.pytorch._building import factory_of, module_of
from orca.learn.pytorch._framework import OPTIMIZER_SETTINGS, TorchFramework
from orca.learn.pytorch.callbacks._on_driver import listeners_of
from orca.learn.pytorch.callbacks.model_checkpoint import ModelCheckpoint
from ray_context.tracebacks import short_tracebacks

__all__ = ["Estimator"]
__getattr__ = old_names(__name__)

_SCHEDULER_FREQUENCIES = ("batch", "epoch", "manual")

Path = str | os.PathLike[str]


@short_tracebacks
class Estimator(BaseEstimator):
    """Trains a PyTorch model on Ray actors. Make one with `Estimator.from_torch`."""

    @staticmethod
    def from_torch(
        *,
        model: Any = None,
        optimizer: Any = None,
        loss: Any = None,
        metrics: Any = None,
        backend: str = "spark",
        config: dict[str, Any] | None = None,
        workers_per_node: int = 1,
        scheduler_creator: Any = None,
        use_tqdm: bool | None = None,
        model_dir: Path | None = None,
        sync_stats: bool = False,
        log_level: int = logging.INFO,
        log_to_driver: bool = True,
        seed: int | None = None,
        timeout: float = 1800.0,
        num_workers: int | None = None,
        min_workers: int | None = None,
        max_failures: int = 3,
        training_operator_cls: type[TrainingOperator] | None = None,
        initialization_hook: Callable[[], object] | None = None,
        scheduler_step_freq: str | None = None,
        use_gpu: bool = False,
        precision: str | None = None,
        use_fp16: bool = False,
        accumulate_steps: int = 1,
        clip_grad_norm: float | None = None,
        sync_batch_norm: bool = True,
        preprocessor: Any = None,
    ) -> Estimator:
        """Makes an estimator sized from the active context. No worker starts until one is needed.

        Args:
            model: `f(config)`, a class, or a module, which is copied.
            optimizer: `f(model, config)` or an optimizer class.
            loss: A loss, a loss class, a function of (output, labels), or `f(config)`.
            metrics: One, a list or a dict by name: those of `orca.learn.metrics`, torchmetrics
                objects, or functions of (predictions, labels).
            backend: "spark", "ray" and "torch_distributed" all mean torch.distributed on Ray.
                "horovod" exchanges through Horovod, and gives the same weights.
            config: Given to every creator. `shuffle` and `drop_last` in it apply to training.
            workers_per_node: The workers of a node share its cores evenly.
            scheduler_creator: `f(optimizer, config)`. It finds `config["steps_per_epoch"]` and
                `config["total_steps"]` of the first fit, where the rows can be counted.
            use_tqdm: Whether the driver shows a progress bar. By default, only in a notebook.
            model_dir: A folder, on the driver or remote, for checkpoints and `last.ckpt`.
            sync_stats: With `reduce_results=False`, gives every worker the global values. Only
                the counts of rows and batches stay its own.
            log_level: At INFO or below, each epoch gets a line, on the logger "orca" or on stderr.
            log_to_driver: Shows what the workers print, with their rank.
            seed: Decides the first weights and the order of the rows. Random by default.
            timeout: Seconds without a finished step after which the workers count as lost.
            num_workers: The total number of workers, in place of `workers_per_node`.
            min_workers: A call continues with as few workers as this, if no more are available.
            max_failures: How often one call restarts after losing a worker or a node.
            training_operator_cls: A subclass of `TrainingOperator`.
            initialization_hook: Called with no arguments on each worker, before the creators.
            scheduler_step_freq: Schedulers are stepped each "epoch" or "batch", or it is "manual".
                By default, those that are made or sized for steps are stepped each batch, and the
                others each epoch.
            use_gpu: Gives each worker a GPU.
            precision: "bf16" or "fp16" runs the model under autocast, the latter with loss scaling.
            use_fp16: The same as `precision="fp16"`.
            accumulate_steps: A step trains on this many batches, one at a time, as on one batch.
            clip_grad_norm: The largest norm of an optimizer's gradients, over the global batch.
            sync_batch_norm: BatchNorm uses the statistics of the global batch. With False, each
                worker uses its own rows, which is faster but depends on the number of workers.
            preprocessor: Turns raw columns into the model's inputs in `fit`, `evaluate` and
                `predict`, and is saved with the model. It is an `orca.data.TabularPreprocessor`,
                which the first `fit` fits on its training rows, or a function of a batch as for
                `transform`. With a `TabularPreprocessor`, the creators also find `num_features`,
                `vocab_sizes` and `num_classes` in their config.
        """
        creators = _calls.merge_creators(
            training_operator_cls,
            model=model,
            optimizer=optimizer,
            loss=loss,
            scheduler_creator=scheduler_creator,
        )
        if scheduler_step_freq is not None:
            arguments.choice("scheduler_step_freq", scheduler_step_freq, _SCHEDULER_FREQUENCIES)
        model_spec = TorchSpec(
            **creators,
            metrics=by_name(metrics),
            config=arguments.config(config),
            operator=training_operator_cls,
            scheduler_step=scheduler_step_freq,
            step_options=arguments.step_options(
                precision, use_fp16, accumulate_steps, clip_grad_norm, sync_batch_norm
            ),
            use_tqdm=None if use_tqdm is None else arguments.flag("use_tqdm", use_tqdm),
        )
        model_spec.check()
        factory = factory_of(model_spec, backend, initialization_hook)
        worker_settings = WorkerSettings(
            workers_per_node=workers_per_node,
            num_workers=num_workers,
            min_workers=min_workers,
            max_failures=max_failures,
            timeout=timeout,
            log_to_driver=log_to_driver,
            use_gpu=use_gpu,
        ).validated()
        spec = EstimatorSpec(
            estimator_class=Estimator,
            framework=TorchFramework(),
            model_spec=model_spec,
            factory=factory,
            seed=arguments.seed(seed),
            worker_settings=worker_settings,
            worker_shape=worker_settings.shape_if_known(),  # It refuses workers that cannot fit.
            model_dir=None if model_dir is None else storage.resolve(model_dir),
            log_level=arguments.count("log_level", log_level, least=0),
            sync_stats=arguments.flag("sync_stats", sync_stats),
            random_parameters=description.drawn_places(model_spec.model),
        )
        return spec.with_preprocessor(preprocessor).build()

    from_mmcv = staticmethod(left_out.refusing("MMCV"))

    def fit(
        self,
        data: Any = None,
        epochs: int = 1,
        max_steps: int | None = None,
        batch_size: int = 32,
        profile: bool = False,
        reduce_results: bool = True,
        feature_cols: Any = None,
        label_cols: Any = None,
        validation_data: Any = None,
        callbacks: list[Callback] | None = None,
        *,
        shuffle: bool | None = None,
        weight_col: str | None = None,
        transform: Transform | Omitted | None = OMITTED,
        allow_nan: bool = False,
        resume: bool = False,
        info: Mapping[str, Any] | None = None,
    ) -> list[Any]:
        """Continues training where the last call ended, and returns each epoch's statistics.

        Args:
            data: A Spark or pandas DataFrame, XShards, a Ray Dataset, `(x, y)` arrays, or
                `f(config, batch_size)`. By default, the data creator of the operator's class.
            max_steps: Trains this many steps in place of `epochs`.
            batch_size: The rows of one step, on all workers together.
            profile: Adds mean times under "profile".
            reduce_results: If False, each epoch has a list with a dict for each worker.
            feature_cols: The model's inputs. docs/columns.md says when they are stacked. Omitted
                `feature_cols` and `label_cols` mean those of the last fit.
            validation_data: Evaluated after each epoch, with the same column arguments.
            shuffle: By default `config["shuffle"]`, else True; a DataLoader decides for itself.
            weight_col: Makes the loss `sum(weight * row's loss) / rows`.
            transform: Maps a batch's dict of arrays, by column name, to the same, in the worker.
                After a fit with one, every call must pass one, or say `transform=None`.
            allow_nan: Lets NaN and infinity through to the model.
            resume: Continues the run in `model_dir` that has the same data and settings, if any.
            info: Is passed to the operator's hooks.
        """
        spec = self._model_spec
        options = Options(
            callbacks=_calls.callback_list(callbacks),
            info=_calls.check_info(info),
            epochs=arguments.count("epochs", epochs, least=0),
            max_steps=arguments.optional_count("max_steps", max_steps),
            profile=arguments.flag("profile", profile),
        )
        needs_labels = _calls.check_fit(spec, options.callbacks)
        data = _calls.resolve_data(spec, data)
        columns = self._columns(
            data, feature_cols, label_cols, weight_col, transform, allow_nan, needs_labels
        )
        reduce_results = arguments.flag("reduce_results", reduce_results)
        request = FitRequest(
            data=data,
            validation_data=validation_data,
            columns=columns,
            batch_size=batch_size,
            shuffle=shuffle,
            options=options,
            bar=_calls.shows_bar(spec, options.callbacks),
            resume=resume,
            identity_settings={
                "scheduler_step_freq": spec.scheduler_step or "epoch",
                "info": options.info,
            },
            logged_arguments={"epochs": epochs} if max_steps is None else {"max_steps": max_steps},
        )
        listeners = listeners_of(options.callbacks, self._fit_context(request))
        by_epoch = self._trainer.fit(request, listeners)
        return [self._results(ranks, reduce_results, metric_names.of_fit) for ranks in by_epoch]

    def evaluate(
        self,
        data: Any = None,
        batch_size: int = 32,
        num_steps: int | None = None,
        profile: bool = False,
        reduce_results: bool = True,
        feature_cols: Any = None,
        label_cols: Any = None,
        callbacks: list[Callback] | None = None,
        *,
        weight_col: str | None = None,
        transform: Transform | Omitted | None = OMITTED,
        allow_nan: bool = False,
        info: Mapping[str, Any] | None = None,
    ) -> Any:
        """Returns `num_samples`, `loss` and each metric, such as `auc`, over all rows.

        The other arguments are those of `fit`.

        Args:
            num_steps: Evaluates only this many batches, from the start.
        """
        spec = self._model_spec
        options = Options(
            callbacks=_calls.callback_list(callbacks),
            info=_calls.check_info(info),
            max_steps=arguments.optional_count("num_steps", num_steps),
            profile=arguments.flag("profile", profile),
        )
        needs_labels = _calls.check_evaluate(spec, options.callbacks)
        data = _calls.resolve_data(spec, data)
        columns = self._columns(
            data, feature_cols, label_cols, weight_col, transform, allow_nan, needs_labels
        )
        reduce_results = arguments.flag("reduce_results", reduce_results)
        by_rank = self._trainer.evaluate(
            data,
            columns,
            batch_size=batch_size,
            options=options,
            bar=_calls.shows_bar(spec, options.callbacks),
        )
        return self._results(by_rank, reduce_results, metric_names.of_torch_evaluation)

    def predict(
        self,
        data: Any,
        batch_size: int = 32,
        feature_cols: Any = None,
        output_cols: list[str] | None = None,
        profile: bool = False,
        callbacks: list[Callback] | None = None,
        *,
        output: str | None = None,
        transform: Transform | Omitted | None = OMITTED,
        allow_nan: bool = False,
    ) -> Any:
        """Returns the data with a `prediction` column added, or arrays if the data is arrays.

        On a Spark DataFrame this is a lazy transformation with the weights as they are now. It
        needs no Ray, and outlives the estimator.

        Args:
            output_cols: A name for each of the model's outputs.
            profile: Has no effect, since predictions have no place for timings.
            output: What the predictions hold. None is the model's own output, such as logits.
                "probability" applies the sigmoid or softmax that the model's loss implies, and
                "class" gives the most probable class. If a preprocessor numbered text labels,
                "class" gives the text. Both are refused if the loss is not a classifier's.
        """
        spec = self._model_spec
        _calls.require(spec, "predict", "model")
        self._trainer.check_fitted()
        options = Options(callbacks=_calls.callback_list(callbacks))
        batch_size = arguments.count("batch_size", batch_size)
        return self._predictor.predict(
            data,
            self._columns(data, feature_cols, None, None, transform, allow_nan, False),
            # A collate function may sort its rows, which would then get each other's predictions.
            batch_size=batch_size if spec.config.get("collate_fn") is None else 1,
            output=output,
            output_cols=output_cols,
            options=options,
            bar=_calls.shows_bar(spec, options.callbacks),
        )

    def get_model(self) -> nn.Module:
        """Returns a new module with the trained weights, in eval mode.

        If the creator makes several models, it returns the first.
        """
        return module_of(self._trainer.spec.factory, self._trainer.snapshot_with_state())

    def get_state_dict(self) -> dict[str, Any]:
        """Returns `epoch`, and lists of state dicts for `models`, `optimizers` and `schedulers`.

        The last two are present only if the estimator has their state.
        """
        return checkpoint.to_state_dict(
            self._trainer.snapshot_with_state(), self._trainer.spec.fitted
        )

    def load_state_dict(
        self, state_dict: dict[str, Any], blocking: bool = True, *, trusted: bool = False
    ) -> None:
        """Loads what `get_state_dict` returned, or a module's own state dict. It always blocks."""
        self._load(state_dict, "state_dict", arguments.trust(trusted))

    @accepts_old_keywords(checkpoint="model_path")
    def save(self, model_path: Path, entire: bool = False) -> Path:
        """Writes one `torch.save` file and returns its path. A failure leaves the old file intact.

        Args:
            entire: Pickles the module itself, in place of the state that training continues from.
        """
        if entire:
            storage.resolve(model_path)  # Refuses a bad path before the model is built.
            metadata, fitted = self._trainer.store.snapshot.metadata, self._trainer.spec.fitted
            storage.write(model_path, checkpoint.module_file(self.get_model(), metadata, fitted))
        else:
            self._trainer.save(model_path)
        return model_path

    @accepts_old_keywords(checkpoint="model_path")
    def load(self, model_path: Path, *, trusted: bool = False) -> None:
        """Reads what `save` wrote, or a module's own state dict. A failure changes nothing.

        Args:
            trusted: Allows a file that holds pickled objects, such as a whole module. Loading
                those runs code from the file.
        """
        source = storage.resolve(model_path).redacted
        trusted = arguments.trust(trusted)
        saved = checkpoint.read(storage.read(model_path), source, trusted=trusted)
        self._load(saved, source, trusted)

    def load_weights(self, path: Path, strict: bool = True, *, trusted: bool = False) -> None:
        """Loads only the model's weights from a file that `load` reads, for a warm start.

        The optimizer, the schedulers and the epoch count start anew, from this estimator's own
        settings. A failure changes nothing.

        Args:
            strict: As in torch, False allows keys that only the file or only the model has.
            trusted: The same as for `load`.
        """
        source, strict = storage.resolve(path).redacted, arguments.flag("strict", strict)
        content, trusted = storage.read(path), arguments.trust(trusted)
        saved = checkpoint.read(content, source, trusted=trusted)
        loaded = checkpoint.from_state_dict(saved, source, self.seed)
        preprocessor = checkpoint.preprocessor_in(saved, source, trusted=trusted)
        spec = spec_after_loading(
            self._trainer, source, preprocessor, loaded, is_partial=not strict
        )
        own = None if strict else self._trainer.snapshot_for(spec)
        weights = Snapshot(
            seed=self.seed,
            state=StateHandle(checkpoint.weights_state(loaded, own, source)),
            metadata=inputs_in(loaded.metadata) if strict or preprocessor else {},
        )
        self._trainer.restore(weights, spec, partly_from=None if strict else content)

    def save_checkpoint(self, model_path: Path) -> None:
        """Writes the same file as `save`."""
        self.save(model_path)

    def load_checkpoint(self, model_path: Path, *, trusted: bool = False) -> None:
        """Does the same as `load`."""
        self.load(model_path, trusted=trusted)

    @staticmethod
    def latest_checkpoint(checkpoint_dir: Path) -> str:
        """Returns the path of `last.ckpt` in the folder."""
        return ModelCheckpoint.get_latest_checkpoint(checkpoint_dir)

    @property
    def _model_spec(self) -> TorchSpec:
        return self._trainer.spec.model_spec

    def _columns(
        self,
        data: Any,
        feature_cols: Any,
        label_cols: Any,
        weight_col: Any,
        transform: Any,
        allow_nan: Any,
        needs_labels: bool,
    ) -> ColumnArguments:
        # Only the user's collate function can turn text and ragged lists into tensors.
        has_collate = self._model_spec.config.get("collate_fn") is not None
        return ColumnArguments(
            feature_cols=feature_cols,
            label_cols=label_cols,
            weight_col=weight_col,
            transform=self._trainer.resolve_transform(transform, data),
            allow_nan=arguments.flag("allow_nan", allow_nan),
            preprocessor=self._trainer.spec.current_preprocessor,
            needs_labels=needs_labels,
            takes_text=has_collate,
            takes_ragged=has_collate,
        )

    def _results(
        self, by_rank: Sequence[Stats], reduce_results: bool, named: Callable[[Any], Any]
    ) -> Any:
        """Returns one pass's statistics as the user gets them: one dict, or one for each worker."""
        if reduce_results:
            return named(by_rank[0].overall)
        if not self._trainer.spec.sync_stats:
            return [named(stats.overall | stats.own) for stats in by_rank]
        counts = ("num_samples", "val_num_samples", "batch_count")
        return [
            named(by_rank[0].overall | {k: own for k, own in stats.own.items() if k in counts})
            for stats in by_rank
        ]

    def _load(self, saved: Any, source: str, trusted: bool) -> None:
        """Restores a saved object, and works out whether `fit` may continue with its optimizer."""
        trainer, snapshot = self._trainer, checkpoint.from_state_dict(saved, source, self.seed)
        preprocessor = checkpoint.preprocessor_in(saved, source, trusted=trusted)
        is_model = isinstance(saved, nn.Module) and self._model_spec.model is None
        spec = spec_after_loading(trainer, source, preprocessor, snapshot, replaces_model=is_model)
        if is_model:
            module = checkpoint.without_header(saved)
            spec = spec.with_model_spec(replace(spec.model_spec, model=module))
        runner = trainer.restore(snapshot, spec)
        if not parts_of(snapshot).get("optimizers"):
            return
        recorded = snapshot.metadata.get(OPTIMIZER_SETTINGS)
        own = trainer.model.optimizer_settings
        # A scheduler that is sized by the number of steps does not exist before the first fit.
        if runner.schedulers and description.lacks_scheduler(recorded):
            recorded = None
        if runner.schedulers and description.lacks_scheduler(own):
            new: Any = trainer.spec.factory.build_single_process(Snapshot(seed=0))
            own = description.settings_as_sized(new, runner)
        trainer.load_conflict = loaded_settings.conflict(
            source,
            recorded or description.optimizer_settings(runner, is_trained=True),
            own,
            has_ended_schedule=description.has_ended_schedule(runner),
            # Recorded settings are those that a driver saw, and the optimizer's are the workers'.
            rate_factor=1 if recorded else trainer.horovod_size(),
            warm_start="load_weights(path)",
        )
