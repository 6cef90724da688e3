"""A call of evaluate or predict, and what a call of fit shares with them.

before_pred_epoch
  before_pred_iter, on_pred_forward, after_pred_iter
after_pred_epoch
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from learn.data.batches import BatchSource
from learn.data.plan import derive_seed
from learn.distributed.channel import Progress, ProgressThrottle
from learn.pytorch.data import devices
from learn.pytorch.metrics.meters import Stats, Timers
from learn.pytorch.options import Options
from learn.pytorch.seeding import seeded
from learn.pytorch.validation import Validation

if TYPE_CHECKING:
    from learn.pytorch.runner import TorchRunner


class Loop:
    def __init__(self, runner: TorchRunner, options: Options) -> None:
        self.runner, self.options = runner, options
        self.timers, self.pace = Timers(), ProgressThrottle()
        self.interrupted = False
        runner._hooks, runner._timers = options.callbacks, self.timers

    def evaluate(self, source: BatchSource[Any]) -> Stats:
        runner = self.runner
        with seeded(derive_seed(runner._seed, runner.epochs, runner.rank)):
            stats = Validation(self, source, self.options.max_steps).run()
        self._add_profile(stats)
        return self._for_driver(stats)

    def predict(self, batch: list[Any]) -> Any:
        runner, hooks = self.runner, self.options.callbacks
        runner.batch = batch
        hooks.call("before_pred_iter", runner)
        with runner._working_on(runner._step):
            if runner.operator is None:
                hooks.main.on_pred_forward(runner)
            else:
                runner.output = runner.operator.predict_batch(runner.batch)
        hooks.call("after_pred_iter", runner)
        runner.batch_idx += 1
        if self.pace.is_due():
            runner._channel.send(Progress(step=runner.batch_idx))
        return runner.output

    def _for_driver(self, stats: Stats) -> Stats:
        """It may have no GPU, and so could not read what hooks have left on one."""
        on_gpu = self.runner._worker_info.has_gpu
        return Stats(*devices.moved((stats.overall, stats.own), "cpu")) if on_gpu else stats

    def _add_profile(self, stats: Stats) -> None:
        if self.options.profile:
            stats.own["profile"] = self.timers.take()
            profiles = self.runner._strategy.gather(stats.own["profile"])
            names = dict.fromkeys(name for profile in profiles for name in profile)
            times = {name: [p[name] for p in profiles if name in p] for name in names}
            stats.overall["profile"] = {name: sum(t) / len(t) for name, t in times.items()}
