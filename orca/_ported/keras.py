"""Analytics Zoo's Keras estimator."""

from typing import Any

from orca._ported.keywords import accepts_old_keywords, read_batch_size
from orca.learn.tf2.estimator import Estimator


class TensorFlow2Estimator(Estimator):
    """The Keras estimator with Analytics Zoo's constructor and argument order.

    As in Zoo, `save` and `load` work on checkpoints, and `fit` also returns each last value as
    `train_<name>`. The constructor also takes any other argument of `Estimator.from_keras`.
    """

    def __init__(
        self,
        model_creator: Any,
        compile_args_creator: Any = None,
        config: dict[str, Any] | None = None,
        verbose: bool = False,
        backend: str = "ray",
        workers_per_node: int = 1,
        cpu_binding: bool = False,
        **kwargs: Any,
    ) -> None:
        config, self._batch_size = read_batch_size(config)
        estimator = Estimator.from_keras(
            model_creator=model_creator,
            compile_args_creator=compile_args_creator,
            config=config,
            verbose=verbose,
            backend=backend,
            workers_per_node=workers_per_node,
            cpu_binding=cpu_binding,
            **kwargs,
        )
        vars(self).update(vars(estimator))

    @accepts_old_keywords(data_creator="data", validation_data_creator="validation_data")
    def fit(  # type: ignore[override]
        self,
        data: Any,
        epochs: int = 1,
        batch_size: int | None = None,
        verbose: int | str = 1,
        callbacks: Any = None,
        validation_data: Any = None,
        class_weight: Any = None,
        steps_per_epoch: int | None = None,
        validation_steps: int | None = None,
        validation_freq: Any = 1,
        data_config: Any = None,
        feature_cols: Any = None,
        label_cols: Any = None,
        **kwargs: Any,
    ) -> dict[str, Any]:
        history = super().fit(
            data,
            epochs,
            self._batch_size if batch_size is None else batch_size,
            verbose,
            callbacks,
            validation_data,
            class_weight,
            steps_per_epoch=steps_per_epoch,
            validation_steps=validation_steps,
            validation_freq=validation_freq,
            data_config=data_config,
            feature_cols=feature_cols,
            label_cols=label_cols,
            **kwargs,
        )
        return history | {f"train_{n}": v[-1] for n, v in history.items() if isinstance(v, list)}

    @accepts_old_keywords(data_creator="data", steps="num_steps")
    def evaluate(  # type: ignore[override]
        self, data: Any, batch_size: int | None = None, *args: Any, **kwargs: Any
    ) -> dict[str, Any]:
        size = self._batch_size if batch_size is None else batch_size
        return super().evaluate(data, size, *args, **kwargs)

    save = Estimator.save_checkpoint  # type: ignore[assignment]
    load = restore = Estimator.load_checkpoint  # type: ignore[assignment]
