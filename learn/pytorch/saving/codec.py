"""Encodes plain values and torch's tensors as bytes that are safe to read from a file."""

import io
from typing import Any

import torch
from torch import nn

from learn.plain import Codec


def dumps(value: Any) -> bytes:
    """Returns the bytes that `torch.save` would write to a file."""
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
        dtype, device = str(value.dtype).removeprefix("torch."), ("cuda",) * value.is_cuda
        return dtype, tuple(value.shape), flat.numpy().tobytes(), *device

    def unpack_tensor(self, packed: Any) -> Any:
        if isinstance(packed, bytes):
            return torch.load(io.BytesIO(packed), map_location="cpu", weights_only=True)
        dtype, shape, content, *device = packed
        tensor = torch.frombuffer(bytearray(content), dtype=getattr(torch, dtype)).view(shape)
        return tensor.cuda() if device and torch.cuda.is_initialized() else tensor.clone()

    def state_of(self, owner: Any) -> Any:
        if isinstance(owner, nn.Parameter):
            return owner.detach()
        if isinstance(owner, torch.Generator):
            return owner.get_state()
        return {n: getattr(owner, n) for n in _metric_states(owner)} or super().state_of(owner)

    def set_state(self, owner: Any, state: Any) -> None:
        if isinstance(owner, nn.Parameter):
            owner.detach().copy_(state)
        elif isinstance(owner, torch.Generator):
            owner.set_state(state)
        elif names := _metric_states(owner):
            for name in names:
                setattr(owner, name, state[name])
        else:
            super().set_state(owner, state)


def _metric_states(owner: Any) -> list[str]:
    """Returns the attributes of a torchmetrics object's state, which its state dict leaves out."""
    has_them = isinstance(owner, nn.Module) and hasattr(type(owner), "metric_state")
    return [*owner.metric_state, "_update_count"] if has_them else []


CODEC = _TorchCodec()
