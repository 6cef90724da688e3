"""The strategies of `backend="horovod"`. Importing this module imports Horovod."""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import horovod.torch as hvd
import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from learn.distributed import horovod
from learn.distributed.worker_info import WorkerInfo
from learn.errors import PeerError
from learn.pytorch.strategy import ConnectedStrategy, Strategy


class _ForPortedCreators(Strategy):
    """Undoes what creators that were written for Horovod do, since the runner does it itself."""

    def creating(self) -> AbstractContextManager[Any]:
        return register_optimizer_step_pre_hook(_skip_dummy_step)

    def adopt(self, optimizer: Any) -> None:
        if type(optimizer).__module__ == hvd.DistributedOptimizer.__module__:
            _unwrap(optimizer)


class SingleProcessHorovodStrategy(_ForPortedCreators):
    """One process on its own, in which `hvd` works."""

    def __init__(self, worker_info: WorkerInfo) -> None:
        super().__init__(worker_info)
        horovod.init_single_process(hvd)


class HorovodStrategy(_ForPortedCreators, ConnectedStrategy):
    """Horovod's collectives. Their names keep them apart from any that the user's code runs.

    Objects do not go through Horovod, since its connections are not authenticated. Nor do small
    arrays, since Horovod would wait for ever for a peer that has come to another collective.
    """

    title = "Horovod"
    checks_collectives = False

    def _join(self) -> None:
        horovod.join(hvd, self.worker_info)

    def all_reduce(self, tensor: torch.Tensor) -> None:
        values = torch.view_as_real(tensor) if tensor.is_complex() else tensor
        with _blaming_peers(), _on_cpu(values) as staged:
            # Horovod saves a round of talk on a name that it has seen with the same shape.
            hvd.allreduce_(staged, name=f"orca.sum.{values.numel()}", op=hvd.Sum)

    def broadcast(self, tensor: torch.Tensor) -> None:
        # As bytes, since Horovod lacks some types.
        with _blaming_peers(), _on_cpu(tensor.view(-1).view(torch.uint8)) as staged:
            hvd.broadcast(staged, 0, name="orca.broadcast")

    def close(self) -> None:
        super().close()
        hvd.shutdown()


def _skip_dummy_step(optimizer: Optimizer, *_: Any) -> None:
    """`hvd.broadcast_optimizer_state` steps a new optimizer on zero gradients, to make its state.

    That would count as Adam's first step, and decay the weights. A step with none does nothing.
    """
    gradients = (p.grad for group in optimizer.param_groups for p in group["params"])
    if not any(gradient.to_dense().any() for gradient in gradients if gradient is not None):
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                parameter.grad = None


def _unwrap(optimizer: Any) -> None:
    """Turns what `hvd.DistributedOptimizer` made, a subclass of the user's, into the user's."""
    # It keeps its options as attributes, but for Adasum, which has a class of its own.
    options = {"op": hvd.Adasum, "compression": optimizer._compression} | vars(optimizer)
    horovod.check_options(hvd, "DistributedOptimizer", options)
    # Its hooks end with the nodes that it holds. Any that a graph keeps alive never come due.
    optimizer.set_backward_passes_per_step(math.inf)
    optimizer._grad_accs.clear()
    optimizer.__class__ = type(optimizer).__base__
    # Horovod's recipe for clipping calls these. Gradients are global once backward() returns.
    optimizer.synchronize = lambda: None
    optimizer.skip_synchronize = nullcontext


@contextmanager
def _on_cpu(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """Only a build with NCCL takes tensors on a GPU."""
    staged = tensor.cpu() if tensor.is_cuda and not hvd.nccl_built() else tensor
    yield staged
    if staged is not tensor:
        tensor.copy_(staged)


@contextmanager
def _blaming_peers() -> Iterator[None]:
    try:
        yield
    except hvd.HorovodInternalError as error:
        raise PeerError(f"Another worker did not take part in a collective: {error}") from None
