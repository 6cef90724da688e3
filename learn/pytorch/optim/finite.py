"""Finds the weights of a torch model that training has made NaN or infinite."""

from collections.abc import Iterator

import torch
from torch import nn
from torch.nn.modules.batchnorm import _NormBase

from learn.pytorch.state import TrainState


class NonFiniteWeights:
    """Tells training's NaNs and infinities from those that a model holds on purpose.

    A tensor may keep as many as it had when the fit began, except that a trained parameter may
    have no NaN. A buffer may also gain infinities, as an attention mask does when it grows, unless
    it is a running statistic.
    """

    def __init__(self, state: TrainState) -> None:
        self._state = state
        self.allow_current_values()

    def allow_current_values(self) -> None:
        """Accepts the values that the weights hold now, since `before_run` may have masked some."""
        self._allowed = {name: _count_non_finite(tensor) for name, tensor, _ in self._tensors()}

    def find(self) -> str | None:
        """Returns the name of the first tensor that has more NaNs or infinities than allowed."""
        for name, tensor, may_be_infinite in self._tensors():
            nans, infinities = _count_non_finite(tensor)
            allowed_nans, allowed_infinities = self._allowed.get(name, (0, 0))
            if nans > (0 if tensor.requires_grad else allowed_nans):
                return name
            if infinities > allowed_infinities and not may_be_infinite:
                return name
        return None

    def _tensors(self) -> Iterator[tuple[str, torch.Tensor, bool]]:
        """Yields `(name, tensor, whether it may gain infinities)` for each parameter and buffer."""
        models = self._state.bare_models
        root = models[0] if len(models) == 1 else nn.ModuleList(models)
        names: dict[torch.Tensor, str] = {p: name for name, p in root.named_parameters()}
        for number, parameter in enumerate(self._state.parameters()):
            yield names.get(parameter, f"parameter {number}"), parameter, False
        for prefix, layer in root.named_modules():
            for name, buffer in layer.named_buffers(prefix, recurse=False):
                yield name, buffer, not isinstance(layer, _NormBase)


@torch.no_grad()
def _count_non_finite(tensor: torch.Tensor) -> tuple[int, int]:
    """Returns the number of NaNs and the number of infinities."""
    if nn.parameter.is_lazy(tensor) or not (tensor.is_floating_point() or tensor.is_complex()):
        return 0, 0
    if tensor.layout is not torch.strided:
        tensor = tensor.to_sparse_coo().coalesce().values()
    if tensor.element_size() == 1:  # torch has no arithmetic for 8-bit floats.
        tensor = tensor.float()
    if tensor.sum().isfinite():  # This settles the usual case in one pass, with no allocation.
        return 0, 0
    return int(tensor.isnan().sum()), int(tensor.isinf().sum())
