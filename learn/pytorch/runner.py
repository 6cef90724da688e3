"""Owns one worker's models and optimizers. It is the `runner` that callbacks are given."""

from __future__ import annotations

import numbers
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.optim import Optimizer

from learn.creators import takes_exactly
from learn.data.batches import Feed
from learn.data.columns import Batch, InputSignature
from learn.distributed.channel import Channel, File
from learn.errors import ArgumentError
from learn.finite import FiniteCheck
from learn.pytorch.adapters import compiled
from learn.pytorch.adapters.operator import overrides
from learn.pytorch.callbacks import CallbackList
from learn.pytorch.data import devices, rows, tensors
from learn.pytorch.data.sources import Loader, open_sources
from learn.pytorch.distributed import layers, replicas
from learn.pytorch.distributed.batch_norm import BatchNormSync
from learn.pytorch.distributed.forward_updates import ForwardUpdates, keeping_tables
from learn.pytorch.loop import Loop
from learn.pytorch.losses.wrapper import LossWrapper, Scores, Step, as_stock_module
from learn.pytorch.metrics.collection import load_stock
from learn.pytorch.metrics.meters import Stats, Timers
from learn.pytorch.optim import closures, precision
from learn.pytorch.optim.schedule import Schedule, length_of
from learn.pytorch.options import Options
from learn.pytorch.saving import checkpoint, state_dicts
from learn.pytorch.saving.changes import ChangeTracker
from learn.pytorch.seeding import seeded
from learn.pytorch.spec import TorchSpec
from learn.pytorch.strategy import Strategy
from learn.pytorch.training import Training
from learn.runner import Output
from learn.state.resume_point import ResumePoint
from learn.state.snapshot import Snapshot, StateHandle


class TorchRunner:
    """docs/callbacks.md lists what callbacks may use. The rest is shared with the loop alone."""

    batch: Any = None
    batch_idx = 0
    output: Any = None
    target: Any = None
    loss: Any = None
    stop = False
    train_loader: Loader | None = None
    val_loader: Loader | None = None
    _pass: Any = None  # the Steps or the Validation under way
    _finite: FiniteCheck | None = None  # during a fit
    _batch_size = 0  # of the latest fit: the rows of one part under accumulate_steps

    def __init__(
        self,
        spec: TorchSpec,
        strategy: Strategy,
        channel: Channel,
        snapshot: Snapshot,
        *,
        predict_only: bool = False,
    ) -> None:
        self._strategy, self._channel, self._worker_info = strategy, channel, strategy.worker_info
        self._seed, self._history, self._metrics = snapshot.seed, snapshot.history, spec.metrics
        if spec.metrics and not predict_only:
            load_stock()  # now, while the driver still allows the time for a start
        self._metadata = snapshot.metadata
        self._step_options, self._scheduler_step = spec.step_options, spec.scheduler_step
        self._use_tqdm = bool(spec.use_tqdm)
        self._step, self._hooks, self._timers = Step(0, None), CallbackList(None), Timers()
        self._batch_norm = BatchNormSync(
            strategy, lambda: self._step, spec.step_options.sync_batch_norm
        )
        self._updates = ForwardUpdates(strategy, spec.step_options.sync_batch_norm)
        self._found_defaults = (
            torch.get_default_dtype(),
            torch.get_float32_matmul_precision(),
            torch.are_deterministic_algorithms_enabled(),
        )
        self._pocket: dict[Any, Any] = {}
        self.rank, self.size, self.config = (
            self._worker_info.rank,
            self._worker_info.size,
            spec.config,
        )
        self.device = strategy.device
        self.scaler = torch.amp.GradScaler(
            self.device.type, enabled=spec.step_options.precision == "fp16"
        )
        self.epochs = self.num_epochs = snapshot.epoch
        self.global_step = snapshot.global_step
        self.epoch_stats: dict[str, Any] = {}
        self.metrics_stats: dict[str, Any] = {}

        with self._creating():
            # An operator's setup may use any of them.
            self._create(spec, predict_only and spec.operator is None)
        self._changes = ChangeTracker(self.models, self.optimizers, self._loss)
        self._restore(snapshot)
        layers.seed_lazy_layers(self.models, self._seed)
        if snapshot.state is None:  # a creator may draw from a generator that is not seeded
            replicas.share(self._parameters(), strategy)
            replicas.share_buffers(self._bare_models, strategy)

        floats = (p.dtype for p in self._parameters() if p.is_floating_point())
        self._floats = next(floats, torch.get_default_dtype())
        self.input_signature = InputSignature(
            one_input=takes_exactly(compiled.inner(self.model).forward, 1),
            one_label=isinstance(self.criterion, LossWrapper) and self.criterion.takes_one_label,
            floats="float64" if self._floats == torch.float64 else "float32",
            narrowed_to={torch.float16: "float16", torch.bfloat16: "bfloat16"}.get(self._floats),
        )

    @contextmanager
    def _creating(self) -> Iterator[None]:
        with seeded(self._seed), self._strategy.creating():
            yield

    def _create(self, spec: TorchSpec, models_only: bool) -> None:
        self.models = self._bare_models = [self._placed(model) for model in spec.build_models()]
        self.optimizers = [] if models_only else spec.build_optimizers(self.models)
        for optimizer in self.optimizers:
            self._strategy.adopt(optimizer)
            if (
                self._worker_info.has_gpu and optimizer.state
            ):  # a ready one, whose state is on the CPU
                optimizer.load_state_dict(optimizer.state_dict())
        self._schedule = Schedule(spec, self.optimizers, self._creating)
        self.schedulers = self._schedule.schedulers
        loss = None if models_only else self._placed(as_stock_module(spec.build_loss()))
        self.criterion: Any = LossWrapper(loss) if callable(loss) else loss
        self.operator = None if spec.operator is None else spec.operator(self)
        if self.operator is not None:
            self.operator.setup(self.config)
        precision.apply(spec.step_options, self.models, self._all_optimizers())
        for optimizer in self._all_optimizers():
            if closures.needs_closure(type(optimizer).step):
                closures.make_loss_global(optimizer, self._strategy, lambda: self._step)

    def _placed(self, thing: Any) -> Any:
        return devices.moved(thing, self.device) if self._worker_info.has_gpu else thing

    @property
    def model(self) -> Any:
        return self.models[0]

    @property
    def optimizer(self) -> Any:
        return self.optimizers[0] if self.optimizers else None

    @property
    def scheduler(self) -> Any:
        return self.schedulers[0] if self.schedulers else None

    @property
    def sample_weight(self) -> torch.Tensor | None:
        """This batch's `weight_col`, for a MainCallback that computes its own loss."""
        return self._step.take_weights()

    @property
    def is_filler(self) -> bool:
        """Whether this worker has no rows in this step, and runs a filler at weight 0."""
        return not self._step.rows

    def put(self, key: Any, value: Any) -> None:
        self._pocket[key] = value

    def get(self, key: Any, default: Any = None) -> Any:
        return self._pocket.get(key, default)

    update = put

    def remove(self, key: Any) -> None:
        del self._pocket[key]

    def get_state_dict(self) -> dict[str, Any]:
        return checkpoint.to_state_dict(self.snapshot())

    def save_checkpoint(
        self, filepath: str | os.PathLike[str], save_weights_only: bool = False
    ) -> None:
        """Rank 0's call has the driver write the file. Those of other ranks do nothing.

        Weights that have stopped being finite are not written, and the fit then raises.
        """
        if self.rank == 0 and (self._finite is None or self._finite.weights_are_finite()):
            snapshot = self.snapshot()
            snapshot = checkpoint.weights_of(snapshot) if save_weights_only else snapshot
            self._channel.send(File(os.fspath(filepath), checkpoint.to_file(snapshot)))

    def fit(
        self,
        train: Feed,
        validation: Feed | None,
        options: Options,
        resume_point: ResumePoint | None = None,
    ) -> list[Stats]:
        resume_point = resume_point or ResumePoint()
        self._metadata = resume_point.metadata
        self._batch_size = train.batch_size // self._step_options.accumulate_steps
        with self._updates.installed(self.models), self._reading(train, validation, options):
            assert self.train_loader is not None
            checked = None if self.val_loader is None else self.val_loader.source
            self._schedule.begin(length_of(options, self.train_loader.source.steps))
            training = Training(self, options, resume_point)
            self._finite = training.finite
            with training.finite.explaining_errors():
                return training.fit(self.train_loader.source, checked)

    def evaluate(self, feed: Feed, options: Options) -> Stats:
        with (
            self._updates.installed(self.models),
            keeping_tables(self.models),
            self._reading(None, feed, options),
        ):
            assert self.val_loader is not None
            return Loop(self, options).evaluate(self.val_loader.source)

    @contextmanager
    def predicting(self, options: Options) -> Iterator[Callable[[Batch, int], Output]]:
        loop = Loop(self, options)

        to_tensors = rows.for_predicting(self)

        def predict(batch: Batch, count: int) -> Output:
            # For each batch, since the caller's own code runs in between.
            with torch.no_grad():
                self._begin_step(Step(count, None))
                output = loop.predict(self._placed(to_tensors(batch)))
            return tensors.to_output(output, count)

        for model in self.models:
            model.eval()
        self._batch_norm.find_layers(self.models)
        self.batch_idx = 0
        with keeping_tables(self.models):
            options.callbacks.call("before_pred_epoch", self)
            yield predict
            options.callbacks.call("after_pred_epoch", self)

    def snapshot(self) -> Snapshot:
        return Snapshot(
            seed=self._seed,
            epoch=self.epochs,
            global_step=self.global_step,
            history=self._history,
            metadata=self._metadata,
            state=StateHandle(state_dicts.capture(self._singles(), self._changes, **self._parts())),
        )

    def close(self) -> None:
        self._strategy.close()
        # The next estimator may get this process, and must not inherit what a creator set.
        floats, precision, is_deterministic = self._found_defaults
        torch.set_default_dtype(floats)
        torch.set_float32_matmul_precision(precision)
        if is_deterministic != torch.are_deterministic_algorithms_enabled():
            torch.use_deterministic_algorithms(is_deterministic)

    @contextmanager
    def _reading(
        self, train: Feed | None, validation: Feed | None, options: Options
    ) -> Iterator[None]:
        self._hooks = options.callbacks
        self._batch_norm.find_layers(self.models)
        try:
            self.train_loader, self.val_loader = (
                None if source is None else Loader(source, self)
                for source in open_sources(train, validation, self)
            )
            yield
        finally:  # an idle worker must not keep the rows alive
            self.train_loader = self.val_loader = self._finite = None
            self.batch = self.output = self.target = self.loss = None

    @contextmanager
    def _mode(self, *, training: bool) -> Iterator[None]:
        for model in self._bare_models:
            model.train(training)
        if training:
            self.models = [layers.Replica(model) for model in self._bare_models]
        try:
            with torch.set_grad_enabled(training):
                yield
        finally:
            self.models = self._bare_models

    def _needs_global_batch(self, *, training: bool) -> bool:
        """Returns whether the rows of a step affect each other, through the loss or BatchNorm."""
        if not training and (
            self._hooks.overrides("on_iter_forward", "on_val_forward")
            or self._overrides("validate", "validate_batch", "forward_batch")
        ):
            return False  # the user's own code may skip a batch, or keep what a filler gave
        is_global_loss = (
            isinstance(self.criterion, LossWrapper) and self.criterion.needs_global_batch
        )
        of_layers = (x.needs_global_batch(training) for x in (self._batch_norm, self._updates))
        return is_global_loss or any(of_layers)

    @contextmanager
    def _working_on(self, step: Step) -> Iterator[None]:
        """Held round the forward and backward passes of a share, and not round callbacks."""
        share = step.rows, step.order is not None
        with self._batch_norm.applied(*share), self._updates.applied(*share):
            yield

    def _begin_step(self, step: Step) -> None:
        self._step = step
        self.output = self.target = self.loss = None
        if isinstance(self.criterion, LossWrapper):
            self.criterion.step = self._step

    @property
    def _loss(self) -> Any:
        """The user's own loss object."""
        return self.criterion._loss if isinstance(self.criterion, LossWrapper) else self.criterion

    @property
    def _scores(self) -> tuple[Scores | None, int | None]:
        if isinstance(self.criterion, LossWrapper):
            return self.criterion.scores, self.criterion.ignored_label
        return None, None

    def _parts(self) -> dict[str, list[Any]]:
        objects = (self._bare_models, self.optimizers, self.schedulers)
        return dict(zip(state_dicts.PARTS, objects, strict=True))

    def _singles(self) -> dict[str, Any]:
        singles: dict[str, Any] = {
            "operator": self.operator,
            "schedule": self._schedule,
            "scaler": self.scaler.is_enabled() and self.scaler,
        }
        return {name: single for name, single in singles.items() if single}

    def _overrides(self, *methods: str) -> bool:
        """Whether the operator has its own of any of these."""
        return self.operator is not None and overrides(type(self.operator), *methods)

    def _all_optimizers(self) -> list[Optimizer]:
        """With those that the operator has made for itself."""
        held = vars(self.operator).values() if self.operator is not None else ()
        own = (thing for thing in held if isinstance(thing, Optimizer))
        return list(dict.fromkeys([*self.optimizers, *own]))

    def _parameters(self) -> list[torch.Tensor]:
        """Each once: the models', then any that only an optimizer has."""
        found = [p for model in self._bare_models for p in model.parameters()]
        for optimizer in self._all_optimizers():
            found += (p for group in optimizer.param_groups for p in group["params"])
        return list(dict.fromkeys(found))

    def _apply_gradients(self) -> None:
        searching = [o for o in self.optimizers if closures.needs_closure(type(o).step)]
        if self.scaler.is_enabled():
            if searching:
                raise ArgumentError(
                    f"{type(searching[0]).__name__} needs a closure, which torch's loss scaling "
                    "for fp16 does not support. Use precision='bf16', or leave precision out."
                )
            precision.step_scaled(self.scaler, self.optimizers)
            return
        for optimizer in self.optimizers:
            if optimizer not in searching:
                optimizer.step()
        for optimizer in searching:  # last, since they leave the gradients of other weights
            known_loss = self.loss if len(self.optimizers) == 1 else None
            closures.step_with_closure(
                optimizer, known_loss, self._pass.evaluate_again, self._step_options.clip_grad_norm
            )

    def _record(self, stats: dict[str, Any]) -> None:
        plain = {k: v.item() if torch.is_tensor(v) and not v.ndim else v for k, v in stats.items()}
        self._history += ({k: v for k, v in plain.items() if isinstance(v, numbers.Real)},)

    def _restore(self, snapshot: Snapshot) -> None:
        self.epochs, self.global_step = snapshot.epoch, snapshot.global_step
        self._history = snapshot.history
        state_dicts.restore(snapshot, self._singles(), self._changes, **self._parts())
