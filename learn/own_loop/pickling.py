"""Pickles what a loop hands over, for a driver that has no GPU and no process group."""

import io
import sys
from typing import Any

import cloudpickle


def dumps(value: Any) -> bytes:
    buffer = io.BytesIO()
    _Pickler(buffer).dump(value)
    return buffer.getvalue()


def same(value: Any) -> Any:
    """Stands, in the bytes, for what was replaced. Saved checkpoints name it."""
    return value


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if (torch := sys.modules.get("torch")) is not None:
            if isinstance(value, torch.nn.parallel.DistributedDataParallel):
                return same, (value.module,)
            # A parameter pickles its data as a tensor, which comes here in turn.
            is_data = isinstance(value, torch.Tensor) and not isinstance(value, torch.nn.Parameter)
            if is_data and value.is_cuda:
                return same, (value.detach().cpu().requires_grad_(value.requires_grad),)
        return super().reducer_override(value)
