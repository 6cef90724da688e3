"""Encodes plain values and torch's tensors as bytes that are safe to read from a file."""

import io
from typing import Any

import torch
from torch import nn

from learn.plain import Codec


def dumps(value: Any) -> bytes:
    buffer = io.BytesIO()
    torch.save(value, buffer)
    return buffer.getvalue()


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
