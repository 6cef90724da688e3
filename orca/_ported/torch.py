"""Analytics Zoo's PyTorch estimator."""

from typing import Any

from learn.pytorch.adapters.operator import TrainingOperator
from orca._ported.keywords import accepts_old_keywords, read_batch_size
from orca.learn import _arguments as arguments
from orca.learn.pytorch.estimator import Estimator


class PyTorchRayEstimator(Estimator):
    """The PyTorch estimator with Analytics Zoo's constructor and argument order.

    As in Zoo, `batch_size` is the batch size of each worker, and schedulers are stepped after each
    batch. The constructor also takes any other argument of `Estimator.from_torch`.
    """

    def __init__(
        self,
        *,
        model_creator: Any = None,
        optimizer_creator: Any = None,
        loss_creator: Any = None,
        metrics: Any = None,
        scheduler_creator: Any = None,
        training_operator_cls: type[TrainingOperator] = TrainingOperator,
        initialization_hook: Any = None,
        config: dict[str, Any] | None = None,
        scheduler_step_freq: str | None = "batch",
        use_tqdm: bool | None = None,
        backend: str = "torch_distributed",
        workers_per_node: int = 1,
        **kwargs: Any,
    ) -> None:
        config, self._worker_batch_size = read_batch_size(config)
        estimator = Estimator.from_torch(
            model=model_creator,
            optimizer=optimizer_creator,
            loss=loss_creator,
            metrics=metrics,
            scheduler_creator=scheduler_creator,
            training_operator_cls=training_operator_cls,
            initialization_hook=initialization_hook,
            config=config,
            scheduler_step_freq=scheduler_step_freq or "manual",
            use_tqdm=use_tqdm,
            backend="ray" if backend == "pytorch" else backend,
            workers_per_node=workers_per_node,
            **kwargs,
        )
        vars(self).update(vars(estimator))

    @accepts_old_keywords(data_creator="data")
    def fit(  # type: ignore[override]
        self,
        data: Any = None,
        epochs: int = 1,
        batch_size: int | None = None,
        profile: bool = False,
        reduce_results: bool = True,
        info: Any = None,
        feature_cols: Any = None,
        label_cols: Any = None,
        validation_data: Any = None,
        callbacks: Any = None,
        **kwargs: Any,
    ) -> list[Any]:
        return super().fit(
            data,
            epochs,
            batch_size=self._global_batch_size(batch_size),
            profile=profile,
            reduce_results=reduce_results,
            info=info,
            feature_cols=feature_cols,
            label_cols=label_cols,
            validation_data=validation_data,
            callbacks=callbacks,
            **kwargs,
        )

    @accepts_old_keywords(data_creator="data")
    def evaluate(  # type: ignore[override]
        self,
        data: Any = None,
        batch_size: int | None = None,
        num_steps: int | None = None,
        profile: bool = False,
        info: Any = None,
        feature_cols: Any = None,
        label_cols: Any = None,
        **kwargs: Any,
    ) -> Any:
        columns = {"feature_cols": feature_cols, "label_cols": label_cols}
        size = self._global_batch_size(batch_size)
        return super().evaluate(data, size, num_steps, profile, info=info, **columns, **kwargs)

    train, validate = fit, evaluate

    def _global_batch_size(self, batch_size: int | None) -> int:
        size = self._worker_batch_size if batch_size is None else batch_size
        return arguments.count("batch_size", size) * self.num_workers
