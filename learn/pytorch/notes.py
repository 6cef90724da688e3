"""What a torch worker holds that no state dict does, for taking up a call of fit again."""

from __future__ import annotations

import io
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from learn import seeding
from learn.marker import UNSHARED
from learn.plain import Codec
from learn.pytorch import devices
from learn.pytorch.callbacks import Hooks
from learn.pytorch.meters import Meter, Stats
from learn.pytorch.state import dumps
from learn.recall import Hook, Recall
from learn.snapshot import Notes

if TYPE_CHECKING:
    from learn.pytorch.runner import TorchRunner


class _TorchCodec(Codec):
    def pack_tensor(self, value: Any) -> Any:
        if type(value) is not torch.Tensor:
            return None
        if value.layout is not torch.strided or value.is_quantized or not value.numel():
            return dumps(value.detach())
        flat = value.detach().cpu().resolve_conj().contiguous().view(-1).view(torch.uint8)
        kind, place = str(value.dtype).removeprefix("torch."), ("cuda",) * value.is_cuda
        return kind, tuple(value.shape), flat.numpy().tobytes(), *place

    def unpack_tensor(self, packed: Any) -> Any:
        if isinstance(packed, bytes):
            return torch.load(io.BytesIO(packed), map_location="cpu", weights_only=True)
        kind, shape, content, *place = packed
        tensor = torch.frombuffer(bytearray(content), dtype=getattr(torch, kind)).view(shape)
        return tensor.cuda() if place and torch.cuda.is_initialized() else tensor.clone()

    def state_of(self, thing: Any) -> Any:
        if isinstance(thing, nn.Parameter):
            return thing.detach()
        if isinstance(thing, torch.Generator):
            return thing.get_state()
        return {n: getattr(thing, n) for n in _metric_states(thing)} or super().state_of(thing)

    def set_state(self, thing: Any, state: Any) -> None:
        if isinstance(thing, nn.Parameter):
            thing.detach().copy_(state)
        elif isinstance(thing, torch.Generator):
            thing.set_state(state)
        elif names := _metric_states(thing):
            for name in names:
                setattr(thing, name, state[name])
        else:
            super().set_state(thing, state)


def _metric_states(thing: Any) -> list[str]:
    """A torchmetrics object leaves these out of its state dict."""
    has_them = isinstance(thing, nn.Module) and hasattr(type(thing), "metric_state")
    return [*thing.metric_state, "_update_count"] if has_them else []


CODEC = _TorchCodec()


def encode_stats(stats: Stats) -> bytes:
    parts = {name: CODEC.dumps_entries(part) for name, part in vars(stats).items()}
    return CODEC.dumps_entries(parts)


def decode_stats(content: bytes) -> Stats:
    return Stats(**{name: CODEC.loads(part) for name, part in CODEC.loads(content).items()})


class Notebook:
    def __init__(self, runner: TorchRunner, hooks: Hooks) -> None:
        self._runner = runner
        self._accumulates = hooks.overrides("on_iter_backward") or runner._overrides(
            "train_epoch", "train_batch"
        )
        owners = {f"{type(c).__name__} {n}": c for n, c in enumerate(hooks.callbacks)}
        owners |= {} if runner.operator is None else {"operator": runner.operator}
        self.recall = Recall(owners, CODEC, self._in_the_snapshot, runner._pocket)

    def between_epochs(self) -> Notes:
        runner = self._runner
        values: dict[str, Any] = {"epoch stats": runner.epoch_stats}
        if self._accumulates:
            values["gradients"] = dict(enumerate(p.grad for p in runner._parameters()))
        return {key: CODEC.dumps_entries(v) for key, v in values.items()} | self.recall.capture()

    def midway(self, meter: Meter) -> Notes:
        values: dict[str, Any] = {
            "meter": meter.to_plain(),
            "random": {"torch": torch.get_rng_state(), "python": seeding.python_state()},
        }
        if self._runner.device.type == "cuda":
            values["random"]["cuda"] = torch.cuda.get_rng_state()
        if self._runner.size > 1:
            values |= {f"{UNSHARED}{n}": {"buffer": b} for n, b in enumerate(self._buffers())}
        return {key: CODEC.dumps_entries(v) for key, v in values.items()} | self.between_epochs()

    @torch.no_grad()
    def restore(self, notes: Notes, fresh: tuple[Hook, ...]) -> None:
        self._runner.epoch_stats = CODEC.loads(notes["epoch stats"])
        gradients = CODEC.loads(notes["gradients"]) if "gradients" in notes else {}
        for number, parameter in enumerate(self._runner._parameters()):
            if number in gradients:
                parameter.grad = devices.moved(gradients[number], parameter.device)
        for number, buffer in enumerate(self._buffers()):
            if own := notes.get(f"{UNSHARED}{number}"):
                buffer.copy_(CODEC.loads(own).get("buffer", buffer))
        self.recall.restore(notes, fresh=fresh)

    def restore_random(self, notes: Notes) -> None:
        states = CODEC.loads(notes["random"])
        torch.set_rng_state(states["torch"])
        if "cuda" in states and self._runner.device.type == "cuda":
            torch.cuda.set_rng_state(states["cuda"])
        seeding.set_python_state(states["python"])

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
