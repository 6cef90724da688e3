"""The Keras estimator. It checks the user's arguments, and its `Trainer` does the work."""

from __future__ import annotations

import inspect
import logging
from collections.abc import Collection, Mapping
from numbers import Real
from typing import Any

from learn import metric_names
from learn.data.columns import Transform
from learn.errors import ArgumentError
from learn.state.snapshot import Snapshot
from learn.tf2.loop import CHECKPOINT_BESTS
from learn.tf2.options import Options
from learn.tf2.spec import KerasSpec
from orca._ported.paths import old_names
from orca.data import storage
from orca.data._convert.selection import ColumnArguments
from orca.learn import _arguments as arguments
from orca.learn._fit_request import FitRequest
from orca.learn._recovery.last_fit import OMITTED, Omitted
from orca.learn._reporting.mlflow import MLflowListener
from orca.learn._spec import EstimatorSpec
from orca.learn._workers import WorkerSettings
from orca.learn.tf2 import _callbacks
from orca.learn.tf2._building import factory_of
from orca.learn.tf2._framework import KerasFramework
from orca.learn.tf2._saving import Path, SavingEstimator
from ray_context.arguments import refuse_unknown
from ray_context.tracebacks import short_tracebacks

__all__ = ["Estimator"]
__getattr__ = old_names(__name__)


@short_tracebacks
class Estimator(SavingEstimator):
    """Trains a Keras model on Ray actors. Make one with `Estimator.from_keras`."""

    @staticmethod
    def from_keras(
        *,
        model_creator: Any = None,
        config: dict[str, Any] | None = None,
        verbose: bool = False,
        workers_per_node: int = 1,
        compile_args_creator: Any = None,
        backend: str = "ray",
        cpu_binding: bool = False,
        log_to_driver: bool = True,
        model_dir: Path | None = None,
        seed: int | None = None,
        timeout: float = 1800.0,
        num_workers: int | None = None,
        min_workers: int | None = None,
        max_failures: int = 3,
        use_gpu: bool = False,
        precision: str | None = None,
        use_fp16: bool = False,
        accumulate_steps: int = 1,
        clip_grad_norm: float | None = None,
        sync_batch_norm: bool = True,
        preprocessor: Any = None,
        **kwargs: Any,
    ) -> Estimator:
        """Makes an estimator sized from the active context. No worker starts until one is needed.

        Args:
            model_creator: `f(config)`, returning a model of Keras 3 or of tf_keras. Without it,
                call `load`.
            config: Given to every creator. `shuffle` and `drop_last` in it apply to training.
            verbose: Logs each epoch to the logger "orca".
            workers_per_node: The workers of a node share its cores evenly.
            compile_args_creator: `f(config)`, returning `compile`'s arguments. It is used if the
                model is not compiled.
            backend: "ray" and "spark" both sum through shared memory on a node, and over
                authenticated connections between nodes. "tf2" uses TensorFlow's collectives, and
                starts its cluster server, which runs any graph for whoever can reach it. "horovod"
                sums through Horovod. All give the same weights.
            cpu_binding: Has no effect: workers get a number of threads, and are never pinned.
            log_to_driver: Shows what the workers print, with their rank.
            model_dir: A folder, on the driver or remote, for checkpoints and `last.ckpt`.
            seed: Decides the first weights and the order of the rows. Random by default.
            timeout: Seconds without a finished step after which the workers count as lost.
            num_workers: The total number of workers, in place of `workers_per_node`.
            min_workers: A call continues with as few workers as this, if no more are available.
            max_failures: How often one call restarts after losing a worker or a node.
            use_gpu: Gives each worker a GPU.
            precision: "bf16" or "fp16" sets Keras's mixed policy while the creator runs.
            use_fp16: The same as `precision="fp16"`.
            accumulate_steps: A step trains on this many batches, one at a time, as on one batch.
            clip_grad_norm: Becomes the optimizer's `global_clipnorm`.
            sync_batch_norm: BatchNormalization uses the statistics of the global batch. With False,
                each worker uses its own rows, except in layers that have `synchronized=True`.
            preprocessor: Turns raw columns into the model's inputs in `fit`, `evaluate` and
                `predict`, and is saved with the model. It is an `orca.data.TabularPreprocessor`,
                which the first `fit` fits on its training rows, or a function of a batch as for
                `transform`. With a `TabularPreprocessor`, the creators also find `num_features`,
                `vocab_sizes` and `num_classes` in their config.
            **kwargs: Refused, with the name of the nearest argument.
        """
        known = inspect.signature(Estimator.from_keras).parameters.keys() - {"kwargs"}
        refuse_unknown("from_keras", kwargs, known, ArgumentError)
        model_spec = KerasSpec(
            model_creator=model_creator,
            compile_args_creator=compile_args_creator,
            config=arguments.config(config),
            step_options=arguments.step_options(
                precision, use_fp16, accumulate_steps, clip_grad_norm, sync_batch_norm
            ),
        )
        model_spec.check()
        arguments.flag("cpu_binding", cpu_binding)
        factory = factory_of(model_spec, backend)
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
            framework=KerasFramework(),
            model_spec=model_spec,
            factory=factory,
            log_level=logging.INFO if arguments.flag("verbose", verbose) else logging.WARNING,
            seed=arguments.seed(seed),
            worker_settings=worker_settings,
            worker_shape=worker_settings.shape_if_known(),  # It refuses workers that cannot fit.
            model_dir=None if model_dir is None else storage.resolve(model_dir),
        )
        return spec.with_preprocessor(preprocessor).build()

    def fit(
        self,
        data: Any,
        epochs: int = 1,
        batch_size: int = 32,
        verbose: int | str = 1,
        callbacks: list[Any] | None = None,
        validation_data: Any = None,
        class_weight: Mapping[int, float] | None = None,
        initial_epoch: int = 0,
        steps_per_epoch: int | None = None,
        validation_steps: int | None = None,
        validation_freq: int | Collection[int] = 1,
        data_config: Any = None,
        feature_cols: Any = None,
        label_cols: Any = None,
        *,
        shuffle: bool | None = None,
        weight_col: str | None = None,
        transform: Transform | Omitted | None = OMITTED,
        allow_nan: bool = False,
        resume: bool = False,
    ) -> dict[str, Any]:
        """Continues training where the last call ended, and returns Keras's history as a dict.

        Args:
            data: A Spark or pandas DataFrame, XShards, a Ray Dataset, `(x, y)` arrays, or
                `f(config, batch_size)` that returns a batched `tf.data.Dataset`.
            epochs: As in Keras, the callbacks see the epochs from `initial_epoch` up to this.
            batch_size: The rows of one step, on all workers together.
            verbose: Unless 0, shows a progress bar on the driver.
            validation_data: Evaluated after each epoch, with the same column arguments.
            steps_per_epoch: By default an epoch has every row once. Otherwise each epoch continues
                where the last one ended, and starts over when the rows run out.
            data_config: Is passed to a data creator as `config["data_config"]`.
            feature_cols: The model's inputs: a list, or a dict by the inputs' names. Omitted
                `feature_cols` and `label_cols` mean those of the last fit.
            label_cols: The model's targets, in the same forms.
            shuffle: By default `config["shuffle"]`, else True; a Dataset decides for itself.
            weight_col: Makes the loss `sum(weight * row's loss) / rows`.
            transform: Maps a batch's dict of arrays, by column name, to the same, in the worker.
                After a fit with one, every call must pass one, or say `transform=None`.
            allow_nan: Lets NaN through to the model.
            resume: Continues the run in `model_dir` that has the same data and settings, if any.
        """
        first = arguments.count("initial_epoch", initial_epoch, least=0)
        options = Options(
            callbacks=_callbacks.for_workers(callbacks),
            verbose=_verbosity(verbose),
            epochs=range(first, arguments.count("epochs", epochs, least=0)),
            steps=arguments.optional_count("steps_per_epoch", steps_per_epoch),
            validation_steps=arguments.optional_count("validation_steps", validation_steps),
            validation_freq=_frequency(validation_freq),
            class_weight=_class_weights(class_weight),
            data_config=data_config,
        )
        columns = self._columns(data, feature_cols, label_cols, weight_col, transform, allow_nan)
        request = FitRequest(
            data=data,
            validation_data=validation_data,
            columns=columns,
            batch_size=batch_size,
            shuffle=shuffle,
            options=options,
            bar=bool(options.verbose),
            resume=resume,
            steps_per_epoch=options.steps,
            identity_settings={
                "class_weight": options.class_weight,
                "initial_epoch": first,
                "data_config": data_config,
            },
            logged_arguments={
                "epochs": epochs,
                "steps_per_epoch": steps_per_epoch,
                "class_weight": class_weight,
            },
        )
        context = self._fit_context(request)
        listeners = [
            MLflowListener(logger, context) for logger in _callbacks.mlflow_callbacks(callbacks)
        ]
        by_epoch = self._trainer.fit(request, listeners)
        history = [by_rank[0] for by_rank in by_epoch]
        if history:
            _callbacks.set_checkpoint_bests(callbacks, history[-1].pop(CHECKPOINT_BESTS, []))
        results: dict[str, Any] = {}
        for logs in history:
            for name, value in logs.items():
                results.setdefault(name, []).append(value)
        steps = history[0]["batch_count"] if history else steps_per_epoch
        return metric_names.of_fit({"verbose": verbose, "epochs": epochs, "steps": steps} | results)

    def evaluate(
        self,
        data: Any,
        batch_size: int = 32,
        num_steps: int | None = None,
        verbose: int | str = 1,
        sample_weight: None = None,
        callbacks: list[Any] | None = None,
        data_config: Any = None,
        feature_cols: Any = None,
        label_cols: Any = None,
        *,
        weight_col: str | None = None,
        transform: Transform | Omitted | None = OMITTED,
        allow_nan: bool = False,
    ) -> dict[str, Any]:
        """Returns `loss` and each metric, such as `auc`, over all rows.

        The other arguments are those of `fit`.

        Args:
            num_steps: Evaluates only this many batches, from the start.
            sample_weight: Refused. Weights travel with their rows, as `weight_col`.
        """
        if sample_weight is not None:
            raise ArgumentError(
                "sample_weight= cannot be lined up with the workers' rows. Use weight_col=, or "
                "give the data as (x, y, weights)."
            )
        options = Options(
            callbacks=_callbacks.for_workers(callbacks),
            verbose=_verbosity(verbose),
            steps=arguments.optional_count("num_steps", num_steps),
            data_config=data_config,
        )
        columns = self._columns(data, feature_cols, label_cols, weight_col, transform, allow_nan)
        logs = self._trainer.evaluate(
            data, columns, batch_size=batch_size, options=options, bar=bool(options.verbose)
        )[0]
        return metric_names.of_keras_evaluation(logs)

    def predict(
        self,
        data: Any,
        batch_size: int = 32,
        verbose: int | str = 1,
        steps: None = None,
        callbacks: list[Any] | None = None,
        data_config: Any = None,
        feature_cols: Any = None,
        min_partition_num: int | None = None,
        output_cols: list[str] | None = None,
        *,
        output: str | None = None,
        transform: Transform | Omitted | None = OMITTED,
        allow_nan: bool = False,
    ) -> Any:
        """Returns the data with a `prediction` column added, or arrays if the data is arrays.

        On a Spark DataFrame this is a lazy transformation with the weights as they are now. It
        needs no Ray, and outlives the estimator.

        Args:
            steps: Refused, since every row gets its prediction.
            data_config: Has no effect, and neither has `min_partition_num`.
            output_cols: A name for each of the model's outputs.
            output: What the predictions hold. None is the model's own output, such as logits.
                "probability" applies the sigmoid or softmax that the model's loss implies, and
                "class" gives the most probable class. If a preprocessor numbered text labels,
                "class" gives the text. Both are refused if the loss is not a classifier's.
        """
        if steps is not None:
            raise ArgumentError("predict takes no steps=: it covers every row. Limit the data.")
        self._trainer.check_fitted()
        options = Options(callbacks=_callbacks.for_workers(callbacks), verbose=_verbosity(verbose))
        return self._predictor.predict(
            data,
            self._columns(data, feature_cols, None, None, transform, allow_nan),
            batch_size=batch_size,
            output=output,
            output_cols=output_cols,
            options=options,
            bar=bool(options.verbose),
        )

    def get_model(self, sample_input: Any = None, set_weights: bool = True) -> Any:
        """Returns a new, plain Keras model with the trained weights and optimizer state.

        Args:
            sample_input: Builds the model, if it has not created its weights yet.
            set_weights: If False, the model is as its creator makes it.
        """
        self._trainer.check_fitted()
        snapshot = self._trainer.snapshot_with_state() if set_weights else Snapshot(seed=self.seed)
        runner = self._runner(snapshot)
        if sample_input is not None and not runner.model.built:
            runner.build(sample_input)
        return runner.model

    def _columns(
        self, data: Any, features: Any, labels: Any, weight: Any, transform: Any, allow_nan: Any
    ) -> ColumnArguments:
        spec = self._trainer.spec
        spec.model_spec.check_has_model()
        return ColumnArguments(
            feature_cols=features,
            label_cols=labels,
            weight_col=weight,
            transform=self._trainer.resolve_transform(transform, data),
            allow_nan=arguments.flag("allow_nan", allow_nan),
            preprocessor=spec.current_preprocessor,
            takes_names=True,
            takes_text=True,
            # A preprocessor that is not fitted yet makes no ragged input, and allows no model.
            has_ragged_inputs=None if spec.awaits_fit else self._has_ragged_inputs,
        )

    def _has_ragged_inputs(self) -> bool:
        return self._runner(Snapshot(seed=self.seed)).input_signature.takes_ragged


def _verbosity(value: Any) -> int:
    if value == "auto":
        return 1
    return int(value) if isinstance(value, bool) else arguments.count("verbose", value, least=0)


def _frequency(value: Any) -> int | frozenset[int]:
    if isinstance(value, Collection) and not isinstance(value, str):
        return frozenset(arguments.count("validation_freq", epoch) for epoch in value)
    return arguments.count("validation_freq", value)


def _class_weights(value: Any) -> dict[int, float] | None:
    if value is None:
        return None
    if not isinstance(value, Mapping) or not all(
        isinstance(number, Real) and float(number).is_integer() and isinstance(weight, Real)
        for number, weight in value.items()
    ):
        raise ArgumentError(f"class_weight maps class numbers to weights, and is {value!r}.")
    return {int(number): float(weight) for number, weight in value.items()}
