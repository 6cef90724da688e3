"""Pickles a loop's results and checkpoints for the driver, which has no GPU or process group.

Saved checkpoints refer to `learn.own_loop.pickling.same` by name, so it must keep that path.
"""

import io
import sys
from typing import Any

from learn.state import stored_code


def dumps(value: Any) -> bytes:
    """Pickles the value, with CUDA tensors on the CPU and DistributedDataParallel unwrapped."""
    buffer = io.BytesIO()
    _Pickler(buffer).dump(value)
    return buffer.getvalue()


def same(value: Any) -> Any:
    """Returns its argument. A pickle calls it to load one object in the place of another."""
    return value


class _Pickler(stored_code.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if (torch := sys.modules.get("torch")) is not None:
            if isinstance(value, torch.nn.parallel.DistributedDataParallel):
                return same, (value.module,)
            # A parameter pickles its data as a plain tensor, which then comes through here.
            is_data = isinstance(value, torch.Tensor) and not isinstance(value, torch.nn.Parameter)
            if is_data and value.is_cuda:
                return same, (value.detach().cpu().requires_grad_(value.requires_grad),)
        return super().reducer_override(value)
