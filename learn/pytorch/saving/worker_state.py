"""What a torch worker holds that no state dict does, for taking up a call of fit again."""

from __future__ import annotations

import zlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.parameter import is_lazy

from learn import seeding
from learn.errors import CheckpointError
from learn.pytorch.callbacks import CallbackList
from learn.pytorch.data import devices
from learn.pytorch.metrics.meters import Meter, Stats
from learn.pytorch.saving.changes import Changes
from learn.pytorch.saving.codec import CODEC
from learn.state.callback_state import CallbackState, Hook
from learn.state.snapshot import EncodedWorkerState
from learn.state.snapshotter import PER_RANK_PREFIX

if TYPE_CHECKING:
    from learn.pytorch.runner import TorchRunner

_OWN_CHANGES = f"{PER_RANK_PREFIX}changes"


def encode_stats(stats: Stats) -> bytes:
    parts = {name: CODEC.dumps_entries(part) for name, part in vars(stats).items()}
    return CODEC.dumps_entries(parts)


def decode_stats(content: bytes) -> Stats:
    return Stats(**{name: CODEC.loads(part) for name, part in CODEC.loads(content).items()})


def _decoded(notes: EncodedWorkerState, key: str) -> dict[Any, Any]:
    return CODEC.loads(notes[key]) if key in notes else {}


def _digest(content: bytes | None) -> int:
    return zlib.crc32(content or b"")


class WorkerState:
    def __init__(self, runner: TorchRunner, hooks: CallbackList) -> None:
        self._runner = runner
        self._accumulates = hooks.overrides("on_iter_backward") or runner._overrides(
            "train_epoch", "train_batch"
        )
        owners = {f"{type(c).__name__} {n}": c for n, c in enumerate(hooks)}
        owners |= {} if runner.operator is None else {"operator": runner.operator}
        self.recall = CallbackState(owners, CODEC, self._in_the_snapshot, runner._pocket)
        self._lazy_layers = {x for x in self._modules() if isinstance(x, LazyModuleMixin)}
        self._first_hooks = self._count_hooks()
        self._after_before_run: Changes = {}

    def notice_before_run(self) -> None:
        """Records what `before_run` has set, which may depend on the number of workers."""
        self.recall.record_hook("call")
        self._after_before_run = self._runner._changes.capture()

    def between_epochs(self) -> EncodedWorkerState:
        runner = self._runner
        values: dict[str, Any] = {"epoch stats": runner.epoch_stats}
        if self._accumulates:
            values["gradients"] = dict(enumerate(p.grad for p in runner._parameters()))
        values["hooks"] = {"added": self._count_hooks() - self._first_hooks}
        values["before_run"] = {k: _digest(v) for k, v in self._after_before_run.items()}
        if runner.size > 1:
            values[_OWN_CHANGES] = runner._changes.capture()
        return {key: CODEC.dumps_entries(v) for key, v in values.items()} | self.recall.capture()

    def midway(self, meter: Meter) -> EncodedWorkerState:
        values: dict[str, Any] = {
            "meter": meter.to_plain(),
            # The loop sets the modes before each epoch, so only a snapshot within one needs them.
            "modes": dict(enumerate(module.training for module in self._modules())),
            "random": {"torch": torch.get_rng_state(), "python": seeding.python_state()},
        }
        if self._runner.device.type == "cuda":
            values["random"]["cuda"] = torch.cuda.get_rng_state()
        if self._runner.size > 1:
            values |= {
                f"{PER_RANK_PREFIX}{n}": {"buffer": b} for n, b in enumerate(self._buffers())
            }
        return {key: CODEC.dumps_entries(v) for key, v in values.items()} | self.between_epochs()

    @torch.no_grad()
    def restore(self, notes: EncodedWorkerState, fresh: tuple[Hook, ...]) -> None:
        self._runner.epoch_stats = CODEC.loads(notes["epoch stats"])
        self._restore_changes(notes, is_other_size=bool(fresh))
        modes = _decoded(notes, "modes")
        for number, module in enumerate(self._modules()):
            module.training = modes.get(number, module.training)
        gradients = _decoded(notes, "gradients")
        for number, parameter in enumerate(self._runner._parameters()):
            if number in gradients:
                parameter.grad = devices.moved(gradients[number], parameter.device)
        for number, buffer in enumerate(self._buffers()):
            if own := notes.get(f"{PER_RANK_PREFIX}{number}"):
                buffer.copy_(CODEC.loads(own).get("buffer", buffer))
        self.recall.restore(notes, keep_from=fresh)

    def restore_random(self, notes: EncodedWorkerState) -> None:
        states = CODEC.loads(notes["random"])
        torch.set_rng_state(states["torch"])
        if "cuda" in states and self._runner.device.type == "cuda":
            torch.cuda.set_rng_state(states["cuda"])
        seeding.set_python_state(states["python"])

    def refuse_lost_hooks(self, notes: EncodedWorkerState) -> None:
        """Raises if the callbacks have registered fewer hooks than they had at the snapshot."""
        if self._count_hooks() - self._first_hooks < _decoded(notes, "hooks").get("added", 0):
            raise CheckpointError(
                "Training cannot be resumed without the hooks that were registered on the model "
                "during training. Register them in before_run, and switch them on by an attribute."
            )

    def _restore_changes(self, notes: EncodedWorkerState, *, is_other_size: bool) -> None:
        """The snapshot has given this worker rank 0's attributes, and some may be its own."""
        tracker = self._runner._changes
        if _OWN_CHANGES in notes:
            tracker.restore(_decoded(notes, _OWN_CHANGES))
        elif is_other_size:
            changes, earlier = tracker.capture(), _decoded(notes, "before_run")
            # What only before_run has set keeps the value that it has just given this worker.
            stands = {
                key: content
                for key, content in self._after_before_run.items()
                if "before_run" in notes and earlier.get(key) == _digest(changes.get(key))
            }
            tracker.restore(changes | stands)

    def _modules(self) -> list[nn.Module]:
        loss = self._runner._loss
        roots = [*self._runner._bare_models, *([loss] if isinstance(loss, nn.Module) else [])]
        return [module for root in roots for module in root.modules()]

    def _count_hooks(self) -> int:
        """Counts the hooks of layers and parameters, which torch has no public way to list."""
        hooks = [p._backward_hooks or () for p in self._runner._parameters() if not is_lazy(p)]
        for module in self._modules():
            # A lazy layer loses a hook of its own in its first step.
            if module not in self._lazy_layers:
                hooks += (module._forward_pre_hooks, module._forward_hooks, module._backward_hooks)
        return sum(map(len, hooks))

    def _buffers(self) -> list[torch.Tensor]:
        """Those that the snapshot has rank 0's of."""
        models = self._runner._bare_models
        kept = {id(value) for m in models for value in m.state_dict(keep_vars=True).values()}
        return [buffer for model in models for buffer in model.buffers() if id(buffer) in kept]

    def _in_the_snapshot(self) -> Iterator[Any]:
        runner = self._runner
        yield from (*runner.models, *runner.optimizers, *runner.schedulers, runner.config)
        yield from (runner, runner.scaler)
        for model in runner._bare_models:
            yield from (*model.modules(), *model.parameters(), *model.buffers())
        for optimizer in runner.optimizers:
            yield from (optimizer.param_groups, *optimizer.param_groups)
