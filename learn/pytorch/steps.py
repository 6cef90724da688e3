"""The steps of one epoch of training.

before_train_iter, on_train_forward, on_iter_backward, after_train_iter
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, closing
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from learn.creators import create
from learn.data.batches import BatchSource, Share
from learn.distributed.global_batch import RowOrder
from learn.errors import ArgumentError
from learn.pytorch.data import tensors
from learn.pytorch.distributed import layers, replicas
from learn.pytorch.distributed.exchange import GradientExchange
from learn.pytorch.losses.wrapper import Step
from learn.pytorch.metrics.meters import Meter
from learn.pytorch.optim import accumulation
from learn.pytorch.passes import Batches, Pass, Report

if TYPE_CHECKING:
    from learn.pytorch.training import Training

_STEP_HOOKS = (
    *("before_iter", "before_train_iter", "after_iter", "after_train_iter"),
    *("on_iter_forward", "on_train_forward", "on_iter_backward"),
)


class Steps(Pass):
    loop: Training

    def __init__(
        self, loop: Training, source: BatchSource[Any], meter: Meter, shares: Iterator[Share[Any]]
    ) -> None:
        super().__init__(loop, meter, source.steps, RowOrder(interleaved=source.fits_any_size))
        runner = self._runner
        runner._batch_norm.find_layers(runner.models)
        runner._batch_norm.refuse_scripted(runner.models)
        self._shares, self._fits_any_size = meter.timing(shares), source.fits_any_size
        self._is_operators = runner._overrides("train_epoch")
        is_custom = runner._overrides("train_epoch", "train_batch")
        # A hook may set runner.stop on one worker only. Without hooks, that round trip is saved.
        self._votes = is_custom or self._hooks.overrides(*_STEP_HOOKS)
        # BatchNorm has collectives of its own, in which another worker may still be waiting.
        is_unchecked = not runner._strategy.checks_collectives
        is_unchecked &= runner._updates.has_collectives or runner._batch_norm.needs_global_batch(
            training=True
        )
        self._exchange = GradientExchange(
            runner._strategy,
            lambda: runner._step,
            wary=is_custom or is_unchecked or self._hooks.overrides("on_iter_backward"),
        )
        self._reported: dict[str, Any] = {}
        self._batch: Any = None
        self.most_rows = 0  # that this worker has had in one step
        # An operator's own loop steps the schedulers itself, unless it calls the stock one.
        self.adjusts_rates = not self._is_operators

    def run(self) -> Report:
        runner, operator = self._runner, self._runner.operator
        is_over = (self._votes and runner.stop) or self.loop.is_last(runner.global_step)
        if self.meter.steps and is_over:
            return 0.0, {}
        with ExitStack() as stack:
            stack.callback(self._exchange.release)
            stack.enter_context(closing(self._shares))
            stack.enter_context(self._running())
            stack.enter_context(layers.after_lazy_layers(runner.models, self._watch))
            self._watch()
            if operator is None:
                for _ in self:
                    self.work()
                return 0.0, {}
            # The loop calls the callbacks, so a train_epoch that would do so gets none.
            info = self.loop.options.info
            returned = create(operator.train_epoch, iterator=self, info=info, callbacks=[])
            self.finish()
            if self._exchange.passes and self._is_operators and runner.size > 1:
                raise ArgumentError(
                    "train_epoch called backward() after its iterator had ended, when the workers' "
                    "gradients can no longer be weighted by their rows. Train on each batch before "
                    "you take the next, or use one worker."
                )
        return self._report_of("train_epoch", returned)

    def work(self) -> None:
        """The stock work of a step, on `runner.batch`."""
        runner, main, timers = self._runner, self._hooks.main, self.loop.timers
        self._batch = runner.batch
        if runner._step_options.accumulate_steps > 1:
            accumulation.accumulate(runner, main, self._exchange, timers)
            runner._apply_gradients()
            return
        with timers("fwd"):
            main.on_train_forward(runner)
        if runner.loss is None and not self._hooks.overrides("on_iter_backward"):
            raise ArgumentError("The forward hook must leave the loss in runner.loss.")
        if not runner.batch_idx:
            self._watch()  # what the first step's hooks have added
        with timers("bwd"):
            main.on_iter_backward(runner)

    def evaluate_again(self) -> torch.Tensor:
        """Computes this step's loss and gradients anew, for an optimizer's closure."""
        runner, main = self._runner, self._hooks.main
        first = runner.output, runner.target, runner.loss  # which the step goes on to report
        runner.batch = self._batch  # a hook may have replaced it by a changed one
        if runner._step_options.accumulate_steps > 1:
            accumulation.accumulate(runner, main, self._exchange, self.loop.timers)
        else:
            main.on_train_forward(runner)
            for optimizer in runner.optimizers:
                optimizer.zero_grad()
            runner.loss.backward()
        loss, (runner.output, runner.target, runner.loss) = runner.loss, first
        return loss

    def add(self, reported: dict[str, Any]) -> None:
        """What an operator says of this step's rows."""
        self._reported = reported

    def totals(self) -> dict[str, Any]:
        """Of the epoch, over all workers. A collective."""
        self.finish()
        self._given = Meter.merged(self._runner._strategy.gather(self.meter)).train_stats()
        return dict(self._given)

    def step_totals(self) -> dict[str, float]:
        """In `after_train_iter`: `runner.metrics_stats` over all workers. A collective."""
        own = Meter(last=dict(self.meter.last))
        self._add_extras(own)
        merged = Meter.merged(self._runner._strategy.gather(own))
        return {name: mean.value for name, mean in merged.last.items()}

    def _watch(self) -> None:
        self._exchange.watch(self._runner._parameters())

    def _steps(self) -> Batches:
        runner, exchange = self._runner, self._exchange
        for runner.batch_idx, share in enumerate(self._shares, self.meter.steps):
            exchange.step_begins(runner._channel.stop_requested() or self.loop.finite.has_failed)
            self.most_rows = max(self.most_rows, share.rows)
            batch, self._reported = self._begin_step(share), {}
            runner.batch = batch if share.rows else tensors.without_rows(batch)
            self._hooks.call("before_train_iter", runner)
            with runner._working_on(runner._step):
                if not share.rows:
                    runner.batch = batch
                leaves = bool((yield runner.batch))
            if exchange.passes or not leaves:  # a batch that was only taken is not counted
                self._end_step(share.rows)
            if self._is_last_step(leaves):
                break
        exchange.step_begins(False)
        runner._step = Step(1, None)

    def _end_step(self, rows: int) -> None:
        runner, meter = self._runner, self.meter
        self._check_weights_were_used()
        loss = self._reported.get("train_loss", runner.loss)
        if runner.loss is None and loss is not None:
            runner.loss = torch.as_tensor(loss, device=runner.device)
        if not rows:
            hidden = tensors.without_rows([runner.batch, runner.output, runner.target])
            runner.batch, runner.output, runner.target = hidden
            is_unknown = loss is None and self._is_operators
            loss = runner.loss = None if is_unknown else torch.zeros((), device=runner.device)
        runner.global_step += 1
        if self.adjusts_rates:
            runner._schedule.adjust("batch", partial(self._hooks.main.on_lr_adjust, runner))

        meter.step(rows)
        loss = loss.item() if isinstance(loss, torch.Tensor) and loss.numel() == 1 else loss
        meter.add("train_loss", loss, runner._step.weight, runner._step.is_sum)
        runner.metrics_stats = self._reported | {"train_loss": loss, "num_samples": rows}
        self._hooks.call("after_train_iter", runner)
        self._add_extras(meter)
        # An operator may report its losses under any names.
        self.loop.finite.after_step(sum(mean.total for mean in meter.last.values()))
        self._show_progress("train_loss", runner.epochs + 1)

    def _add_extras(self, meter: Meter) -> None:
        for name, value in self._runner.metrics_stats.items():
            if name not in ("train_loss", "num_samples"):
                meter.add(name, value, self._runner._step.rows)

    def _is_last_step(self, leaves: bool) -> bool:
        loop, runner = self.loop, self._runner
        loop.interrupted |= self._exchange.stop_agreed
        ends = self._votes and loop.agree_to_end(leaves)
        # After the vote, which is where a worker that has skipped a backward pass is found out.
        is_first = runner.global_step == loop.snapshotter.position.first_step + 1
        if is_first and runner._step_options.sync_batch_norm and not self._is_operators:
            replicas.realign_buffers(runner._bare_models, runner._strategy)  # to refuse early
        # No snapshot holds the variables of an operator's own loop, so its epoch starts again.
        if not self._is_operators and (loop.interrupted or loop.snapshotter.is_due()):
            loop.snapshotter.publish(
                partial(loop.notebook.midway, self.meter),
                stop=bool(runner.stop),
                step=self.meter.steps,
                fits_any_size=self._fits_any_size,
            )
        return ends or loop.interrupted or loop.is_last(runner.global_step)
