"""Builds the statistics of steps and epochs that the callbacks and the driver receive.

The functions whose names start with `gather_`, and `add_profile`, are collectives.
"""

import numbers
from typing import Any

import torch

from learn.distributed.channel import Progress
from learn.errors import DataError
from learn.metric_names import Results
from learn.pytorch.data import devices
from learn.pytorch.metrics.meters import Meter, Stats
from learn.pytorch.metrics.operator_stats import OperatorStats
from learn.pytorch.state import EpochState, PassState, TrainState


def send_progress(state: TrainState, current: PassState, loss_name: str, epoch: int | None) -> None:
    """Tells the driver how far the pass has come, a few times a second and after its last step."""
    meter = current.meter
    if state.pace.is_due() or meter.steps == current.num_steps:
        progress = Progress(
            epoch=epoch,
            epochs=state.num_epochs,
            step=meter.steps,
            steps=current.num_steps,
            rows=meter.rows * state.size,
            loss=meter.means[loss_name].value if loss_name in meter.means else None,
        )
        state.channel.send(progress)


def add_step_stats(state: TrainState, meter: Meter) -> None:
    """Adds the numbers that callbacks or the operator have put in `metrics_stats` to the meter."""
    stats = state.metrics_stats  # A callback may have replaced it with a dict of its own.
    for name, value in (stats.as_reported() if isinstance(stats, Results) else stats).items():
        if name not in ("train_loss", "num_samples"):
            meter.add(name, value, state.step_info.rows)


def gather_step_stats(state: TrainState) -> dict[str, float]:
    """Returns the means of `metrics_stats` over all workers. Call it in `after_train_iter`."""
    assert state.current_epoch is not None
    own = Meter(last=dict(state.current_epoch.meter.last))
    add_step_stats(state, own)
    merged = Meter.merged(state.strategy.all_gather(own))
    return {name: mean.value for name, mean in merged.last.items()}


def gather_train_totals(state: TrainState, epoch: EpochState) -> dict[str, Any]:
    """Ends the steps of an operator's epoch, and returns their statistics over all workers."""
    assert epoch.iterator is not None
    epoch.iterator.finish()
    epoch.totals = Meter.merged(state.strategy.all_gather(epoch.meter)).train_stats()
    return dict(epoch.totals)


def gather_epoch_stats(
    state: TrainState, epoch: EpochState, operator_stats: OperatorStats, restarts: int
) -> Stats:
    """Returns the statistics of an epoch's steps, and raises if they had too few rows to train."""
    own = epoch.meter, operator_stats, epoch.max_rows
    meters, all_operator_stats, max_rows = zip(*state.strategy.all_gather(own), strict=True)
    meter = Meter.merged(list(meters))
    if not meter.rows:
        cause = "train_epoch trained on" if epoch.has_custom_loop else "the data creator gave"
        raise DataError(
            f"The training data is empty: {cause} no batch. Check that the data has rows, and that "
            "they are not all dropped or skipped."
        )
    parts = state.step_options.accumulate_steps
    # The total also covers the steps before a restart, which `max_rows` does not.
    has_few_rows = meter.rows <= meter.steps * state.size * parts
    if meter.steps > 1 and has_few_rows and max(max_rows) <= parts:
        state.batch_norm.check_single_row_batches()
    overall = {
        "epoch": state.epochs + 1,
        **meter.train_stats(),
        **OperatorStats.merge(all_operator_stats),
        "restarts": restarts,
    }
    return Stats(overall, epoch.meter.train_stats() | operator_stats.values)


def add_validation_stats(state: TrainState, stats: Stats, validation: Stats | None) -> None:
    """Adds the results of validation to an epoch's statistics, under names that start with val_."""

    def key_of(name: str) -> str:
        has_prefix = name.startswith("val_") and name not in state.metrics
        return name if has_prefix else f"val_{name.lower()}"

    if validation is not None:
        stats.overall.update({key_of(name): value for name, value in validation.overall.items()})
        stats.own.update({key_of(name): value for name, value in validation.own.items()})


def add_profile(state: TrainState, stats: Stats) -> None:
    """Adds the mean times to the statistics, if the call has `profile=True`."""
    if state.profile:
        stats.own["profile"] = state.timers.take()
        profiles = state.strategy.all_gather(stats.own["profile"])
        names = dict.fromkeys(name for profile in profiles for name in profile)
        times = {name: [p[name] for p in profiles if name in p] for name in names}
        stats.overall["profile"] = {name: sum(t) / len(t) for name, t in times.items()}


def add_to_history(state: TrainState, stats: Stats) -> None:
    """Appends the numbers among an epoch's statistics to the history that snapshots hold."""
    values = {
        name: value.item() if torch.is_tensor(value) and value.numel() == 1 else value
        for name, value in stats.overall.items()
    }
    state.history += ({k: v for k, v in values.items() if isinstance(v, numbers.Real)},)


def on_cpu(state: TrainState, stats: Stats) -> Stats:
    """Moves any tensors in the statistics to the CPU, since the driver may have no GPU."""
    if not state.strategy.worker_info.has_gpu:
        return stats
    return Stats(*devices.to_device((stats.overall, stats.own), "cpu"))
