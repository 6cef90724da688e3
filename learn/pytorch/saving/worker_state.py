"""Saves and restores what a worker needs to continue a fit, beyond the state dicts."""

import zlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.parameter import is_lazy

from learn import seeding
from learn.errors import CheckpointError
from learn.pytorch.data import devices
from learn.pytorch.metrics.meters import Meter, Stats
from learn.pytorch.saving.changes import Changes
from learn.pytorch.saving.codec import CODEC
from learn.pytorch.state import TrainState
from learn.state.callback_state import CallbackState, Hook
from learn.state.snapshot import EncodedWorkerState
from learn.state.snapshotter import PER_RANK_PREFIX

_OWN_CHANGES = f"{PER_RANK_PREFIX}changes"


def encode_stats(stats: Stats) -> bytes:
    return CODEC.dumps_entries(_encode_entries(vars(stats)))


def decode_stats(content: bytes) -> Stats:
    return Stats(**{name: CODEC.loads(part) for name, part in CODEC.loads(content).items()})


def decode_meter(encoded: EncodedWorkerState) -> Meter:
    """Returns the meter of a worker state that `capture_mid_epoch` made."""
    return Meter.from_plain(CODEC.loads(encoded["meter"]))


def _encode_entries(values: dict[str, Any]) -> EncodedWorkerState:
    return {key: CODEC.dumps_entries(value) for key, value in values.items()}


def _decode_entry(encoded: EncodedWorkerState, key: str) -> dict[Any, Any]:
    return CODEC.loads(encoded[key]) if key in encoded else {}


def _checksum(content: bytes | None) -> int:
    return zlib.crc32(content or b"")


class WorkerState:
    """Captures the state that may differ between workers, as encoded entries by name.

    The entries hold the callbacks' attributes, the random generators, the epoch's meter, leftover
    gradients and this worker's own buffers. Checkpoints store their names.
    """

    def __init__(self, state: TrainState) -> None:
        self._state = state
        # The user's own backward pass may let gradients add up over several steps.
        has_custom_step = state.operator_replaces("train_epoch", "train_batch")
        self._saves_gradients = has_custom_step or state.callbacks.overrides("on_iter_backward")
        owners = {f"{type(c).__name__} {n}": c for n, c in enumerate(state.callbacks)}
        owners |= {} if state.operator is None else {"operator": state.operator}
        self.callback_state = CallbackState(
            owners, CODEC, self._saved_elsewhere, state.shared_values
        )
        self._lazy_layers = {x for x in self._modules() if isinstance(x, LazyModuleMixin)}
        self._initial_hook_count = self._count_hooks()
        self._changes_after_before_run: Changes = {}

    def record_before_run(self) -> None:
        """Records what `before_run` has set, which may depend on the number of workers."""
        self.callback_state.record_hook("call")
        self._changes_after_before_run = self._state.changes.capture()

    def capture_between_epochs(self) -> EncodedWorkerState:
        state = self._state
        values: dict[str, Any] = {"epoch stats": state.epoch_stats}
        if self._saves_gradients:
            values["gradients"] = dict(enumerate(p.grad for p in state.parameters()))
        values["hooks"] = {"added": self._count_hooks() - self._initial_hook_count}
        values["before_run"] = {k: _checksum(v) for k, v in self._changes_after_before_run.items()}
        if state.size > 1:
            values[_OWN_CHANGES] = state.changes.capture()
        return _encode_entries(values) | self.callback_state.capture()

    def capture_mid_epoch(self, meter: Meter) -> EncodedWorkerState:
        values: dict[str, Any] = {
            "meter": meter.to_plain(),
            # The loop sets the modes before each epoch, so only a snapshot within one needs them.
            "modes": dict(enumerate(module.training for module in self._modules())),
            "random": {"torch": torch.get_rng_state(), "python": seeding.python_state()},
        }
        if self._state.device.type == "cuda":
            values["random"]["cuda"] = torch.cuda.get_rng_state()
        if self._state.size > 1:
            values |= {
                f"{PER_RANK_PREFIX}{n}": {"buffer": b} for n, b in enumerate(self._saved_buffers())
            }
        return _encode_entries(values) | self.capture_between_epochs()

    @torch.no_grad()
    def restore(self, encoded: EncodedWorkerState, rank_dependent_hooks: tuple[Hook, ...]) -> None:
        """Restores everything but the random generators and the meter.

        `rank_dependent_hooks` is empty if the number of workers is unchanged. Otherwise it names
        the hooks whose fresh values take precedence over the saved ones.
        """
        self._state.epoch_stats = CODEC.loads(encoded["epoch stats"])
        self._restore_changes(encoded, is_other_world_size=bool(rank_dependent_hooks))
        modes = _decode_entry(encoded, "modes")
        for number, module in enumerate(self._modules()):
            module.training = modes.get(number, module.training)
        gradients = _decode_entry(encoded, "gradients")
        for number, parameter in enumerate(self._state.parameters()):
            if number in gradients:
                parameter.grad = devices.to_device(gradients[number], parameter.device)
        for number, buffer in enumerate(self._saved_buffers()):
            if own := encoded.get(f"{PER_RANK_PREFIX}{number}"):
                buffer.copy_(CODEC.loads(own).get("buffer", buffer))
        self.callback_state.restore(encoded, keep_from=rank_dependent_hooks)

    def restore_random(self, encoded: EncodedWorkerState) -> None:
        states = CODEC.loads(encoded["random"])
        torch.set_rng_state(states["torch"])
        if "cuda" in states and self._state.device.type == "cuda":
            torch.cuda.set_rng_state(states["cuda"])
        seeding.set_python_state(states["python"])

    def check_no_hooks_lost(self, encoded: EncodedWorkerState) -> None:
        """Raises if the callbacks have registered fewer hooks than they had at the snapshot."""
        expected = _decode_entry(encoded, "hooks").get("added", 0)
        if self._count_hooks() - self._initial_hook_count < expected:
            raise CheckpointError(
                "Training cannot be resumed without the hooks that were registered on the model "
                "during training. Register them in before_run, and switch them on by an attribute."
            )

    def _restore_changes(self, encoded: EncodedWorkerState, *, is_other_world_size: bool) -> None:
        """Corrects the models' attributes, for which the snapshot has only rank 0's values."""
        tracker = self._state.changes
        if _OWN_CHANGES in encoded:
            tracker.restore(_decode_entry(encoded, _OWN_CHANGES))
        elif is_other_world_size:
            changes, earlier = tracker.capture(), _decode_entry(encoded, "before_run")
            # A value that only `before_run` has set stays as that hook has just set it here.
            from_before_run = {
                key: content
                for key, content in self._changes_after_before_run.items()
                if "before_run" in encoded and earlier.get(key) == _checksum(changes.get(key))
            }
            tracker.restore(changes | from_before_run)

    def _modules(self) -> list[nn.Module]:
        loss = self._state.wrapped_loss
        roots = [*self._state.bare_models, *([loss] if isinstance(loss, nn.Module) else [])]
        return [module for root in roots for module in root.modules()]

    def _count_hooks(self) -> int:
        """Counts the hooks of layers and parameters, which torch has no public way to list."""
        hooks = [p._backward_hooks or () for p in self._state.parameters() if not is_lazy(p)]
        for module in self._modules():
            # A lazy layer loses a hook of its own in its first step.
            if module not in self._lazy_layers:
                hooks += (module._forward_pre_hooks, module._forward_hooks, module._backward_hooks)
        return sum(map(len, hooks))

    def _saved_buffers(self) -> list[torch.Tensor]:
        """Returns the buffers in the state dicts, of which the snapshot has rank 0's values."""
        models = self._state.bare_models
        saved_ids = {id(value) for m in models for value in m.state_dict(keep_vars=True).values()}
        return [buffer for model in models for buffer in model.buffers() if id(buffer) in saved_ids]

    def _saved_elsewhere(self) -> Iterator[Any]:
        """Yields the objects that are not saved again when a callback holds them."""
        state = self._state
        yield from (*state.models, *state.optimizers, *state.schedulers, state.config)
        yield state.scaler
        for model in state.bare_models:
            yield from (*model.modules(), *model.parameters(), *model.buffers())
        for optimizer in state.optimizers:
            yield from (optimizer.param_groups, *optimizer.param_groups)
