"""Keeps the workers' copies of a model the same."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

import torch
from torch import nn
from torch.nn.modules.batchnorm import _NormBase

from learn.errors import ArgumentError
from learn.pytorch.adapters.compiled import plain_name
from learn.pytorch.distributed.forward_updates import has_spectral_norm
from learn.pytorch.strategy import Strategy

# How far the workers' copies of a value may differ by rounding, relative to its tensor's largest.
_ON_ONE_HOST, _ON_UNLIKE_PROCESSORS = 1e-6, 1e-4


@torch.no_grad()
def share(values: Iterable[torch.Tensor], strategy: Strategy) -> None:
    """Gives every worker rank 0's values."""
    if strategy.worker_info.size == 1:
        return
    for tensor in dict.fromkeys(values):
        if not nn.parameter.is_lazy(tensor) and not tensor.is_sparse and tensor.numel():
            shared = tensor.detach().contiguous()
            strategy.broadcast(shared)
            tensor.copy_(shared)


def share_buffers(models: Iterable[nn.Module], strategy: Strategy) -> None:
    share((buffer for model in models for buffer in model.buffers()), strategy)


@torch.no_grad()
def checksums(parameters: Iterable[torch.Tensor], strategy: Strategy) -> list[float]:
    if strategy.worker_info.size == 1:  # there is nobody to compare them with
        return []
    present = (p for p in parameters if not nn.parameter.is_lazy(p))
    return [p.abs().sum(dtype=torch.float64).nan_to_num().item() for p in present]


def realign(
    parameters: Iterable[torch.Tensor], sums: Sequence[list[float]], strategy: Strategy
) -> None:
    """Gives all workers rank 0's weights if their `checksums` differ only by rounding.

    That happens on unlike CPUs. A larger difference is an error on every worker.
    """
    if all(own == sums[0] for own in sums):
        return
    if _share_and_compare({str(n): p for n, p in enumerate(parameters)}, strategy) is not None:
        raise ArgumentError(
            "The workers' weights drifted apart in this epoch. Something changes them from a "
            "worker's own rows or random numbers, such as a layer that writes to its weights in "
            "forward, or a callback. Make that change alike on every worker, such as to all rows "
            "of a table after each step, or use one worker."
        )


def realign_buffers(models: Sequence[nn.Module], strategy: Strategy) -> None:
    """Gives all workers rank 0's buffers, and raises if the workers' own rows have changed one."""
    if strategy.worker_info.size == 1:
        return
    buffers, stock, caches = {}, [], set()
    for name, layer, attribute in _buffers(models):
        # These are kept alike in each step, so only a callback that ran the model can part them.
        if isinstance(layer, _NormBase) or has_spectral_norm(layer):
            stock.append(getattr(layer, attribute))
        else:
            buffers[name] = getattr(layer, attribute)
            caches |= {name} if attribute in layer._non_persistent_buffers_set else set()
    share(stock, strategy)
    if (differing := _share_and_compare(buffers, strategy, caches)) is not None:
        raise ArgumentError(
            f"The buffer {differing} differs between the workers, because each changes it from its "
            "own rows or random numbers, as a moving average or a quantisation observer does. No "
            "worker then has what one process would. Combine the update over the workers with "
            "torch.distributed.all_reduce, use one worker, or pass sync_batch_norm=False to keep "
            "the first worker's buffers."
        )


def _buffers(models: Sequence[nn.Module]) -> Iterator[tuple[str, nn.Module, str]]:
    """Yields each buffer's full name, its layer, and its name in that layer."""
    for number, model in enumerate(models):
        for prefix, layer in model.named_modules(prefix=f"models[{number}]" if number else "model"):
            for attribute, _ in layer.named_buffers(recurse=False):
                yield plain_name(f"{prefix}.{attribute}"), layer, attribute


@torch.no_grad()
def _share_and_compare(
    tensors: Mapping[str, torch.Tensor], strategy: Strategy, caches: Collection[str] = ()
) -> str | None:
    """Does what `share` does, and names a tensor that differed by more than rounding on any worker.

    One of the `caches` is left alone if its shape differs, since it has grown with the inputs.
    """
    is_lazy, worker_info = nn.parameter.is_lazy, strategy.worker_info
    own = {n: (t.shape, t.dtype) for n, t in tensors.items() if not (is_lazy(t) or t.is_sparse)}
    forms = strategy.gather(own)
    names = dict.fromkeys(name for form in forms for name in form)
    unlike = [name for name in names if len({form.get(name) for form in forms}) > 1]
    differing = [name for name in unlike if name not in caches]
    is_one_host = (
        len({url.rpartition(":")[0] for url in worker_info.urls}) == 1 and not worker_info.has_gpu
    )
    for tensor, name in {tensors[name]: name for name in names if name not in unlike}.items():
        before = tensor.clone()
        share([tensor], strategy)
        if not _is_close(before, tensor, _ON_ONE_HOST if is_one_host else _ON_UNLIKE_PROCESSORS):
            differing.append(name)
    return next((name for found in strategy.gather(differing) for name in found), None)


def _is_close(own: torch.Tensor, first: torch.Tensor, tolerance: float) -> bool:
    if torch.equal(own, first):
        return True
    if not (own.is_floating_point() or own.is_complex()):
        return False
    largest = first.abs().nan_to_num(posinf=0.0).max().item()
    limit = largest * max(tolerance, 2 * torch.finfo(own.dtype).eps)
    return torch.allclose(own, first, rtol=0.0, atol=limit, equal_nan=True)
