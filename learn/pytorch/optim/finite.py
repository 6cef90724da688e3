"""Finds the weights of a torch runner that training has made NaN or infinite."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch
from torch import nn
from torch.nn.modules.batchnorm import _NormBase

if TYPE_CHECKING:
    from learn.pytorch.runner import TorchRunner


class NonFiniteWeights:
    """Tells training's NaNs and infinities from those that a model holds on purpose.

    A tensor may keep as many as it had when the fit began, except that a trained parameter may
    have no NaN. A buffer may also gain infinities, as an attention mask does when it grows, unless
    it is a running statistic.
    """

    def __init__(self, runner: TorchRunner) -> None:
        self._runner = runner
        self.allow_present()

    def allow_present(self) -> None:
        """Accepts what the weights hold now. A callback's `before_run` may have masked some."""
        self._allowed = {name: _count(tensor) for name, tensor, _ in self._tensors()}

    def find(self) -> str | None:
        """Gives the name of the first tensor that holds more than it may."""
        for name, tensor, may_be_infinite in self._tensors():
            nans, infinities = _count(tensor)
            allowed_nans, allowed_infinities = self._allowed.get(name, (0, 0))
            if nans > (0 if tensor.requires_grad else allowed_nans):
                return name
            if infinities > allowed_infinities and not may_be_infinite:
                return name
        return None

    def _tensors(self) -> Iterator[tuple[str, torch.Tensor, bool]]:
        """Yields each one's name, the tensor, and whether it may gain infinities."""
        models = self._runner._bare_models
        root = models[0] if len(models) == 1 else nn.ModuleList(models)
        names = {parameter: name for name, parameter in root.named_parameters()}
        for number, parameter in enumerate(self._runner._parameters()):
            yield names.get(parameter, f"parameter {number}"), parameter, False
        for prefix, layer in root.named_modules():
            for name, buffer in layer.named_buffers(prefix, recurse=False):
                yield name, buffer, not isinstance(layer, _NormBase)


@torch.no_grad()
def _count(tensor: torch.Tensor) -> tuple[int, int]:
    """Counts NaNs and infinities."""
    if nn.parameter.is_lazy(tensor) or not (tensor.is_floating_point() or tensor.is_complex()):
        return 0, 0
    if tensor.layout is not torch.strided:
        tensor = tensor.to_sparse_coo().coalesce().values()
    if tensor.element_size() == 1:  # torch has no arithmetic for 8-bit floats
        tensor = tensor.float()
    if tensor.sum().isfinite():  # the usual case, in one pass that allocates nothing
        return 0, 0
    return int(tensor.isnan().sum()), int(tensor.isinf().sum())
