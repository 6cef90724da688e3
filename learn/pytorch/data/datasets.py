"""Splits a DataLoader over a map-style data set between the workers."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from torch.utils import data

from learn.data.batches import Share, own_rows
from learn.data.plan import BatchPlan, derive_seed
from learn.errors import DataError
from learn.pytorch.data.rows import GlobalCollate
from learn.pytorch.seeding import seeded, seeded_items
from learn.pytorch.strategy import Strategy


def can_split(loader: Any) -> bool:
    """Returns whether `DatasetSource` can take over the choice of the loader's indices."""
    return (
        type(loader) is data.DataLoader  # A subclass may do anything in `__iter__`.
        and not isinstance(loader.dataset, data.IterableDataset)
        and loader.batch_sampler is not None
        and not isinstance(loader.sampler, data.DistributedSampler)  # The user has split it.
    )


class DatasetSource:
    """A batch source that gives each worker its rows of each batch, with no padding or repeats."""

    fits_any_size = True

    def __init__(
        self,
        loader: data.DataLoader[Any],
        strategy: Strategy,
        *,
        seed: int,
        batch_size: int | None,
        shuffle: bool | None,
        training: bool,
        whole_batches: bool,
    ) -> None:
        """Checks that all workers have a data set of the same size. It is a collective.

        Args:
            batch_size: The size of a global batch, or None if the loader has a batch sampler.
            shuffle: Whether to shuffle. With None, the loader's sampler decides.
            whole_batches: Whether each worker collates the global batch, and then takes its rows.
        """
        self._loader, self.dataset = loader, loader.dataset
        self._worker_info, self._whole_batches = strategy.worker_info, whole_batches
        sampler: Any = loader.sampler
        sizes = strategy.all_gather(len(sampler if batch_size else loader))
        if len(set(sizes)) > 1:
            raise DataError(
                f"The data creator returned data sets of different sizes on the workers: {sizes}. "
                "Return the whole data set on every worker, because orca splits it among them."
            )
        is_random = type(sampler) is data.RandomSampler and not sampler.replacement
        is_stock = type(sampler) is data.SequentialSampler or is_random
        self._takes_every_row = is_stock and len(sampler) == len(sampler.data_source)
        self._plan = BatchPlan(
            rows=sizes[0],
            batch_size=batch_size or 1,
            shuffle=training and (is_random if shuffle is None else shuffle),
            drop_last=training and loader.drop_last,
            seed=seed,
            rank=0 if whole_batches else self._worker_info.rank,
            workers=1 if whole_batches else self._worker_info.size,
            row_bytes=8,
        )
        self.steps = self._plan.steps
        # The random generators of a loader's own processes cannot be restored.
        self.can_seek = not loader.num_workers

    def epoch(self, epoch: int, first_step: int = 0) -> Iterator[Share[Any]]:
        shares, filler = self._indices(epoch)
        shares, original, whole = shares[first_step:], self._loader, self._whole_batches
        collate = (
            GlobalCollate(original.collate_fn, self._worker_info) if whole else original.collate_fn
        )
        loader = data.DataLoader(
            original.dataset,
            batch_sampler=[share or filler for share in shares],
            collate_fn=collate,
            num_workers=original.num_workers,
            pin_memory=original.pin_memory,
            timeout=original.timeout,
            worker_init_fn=original.worker_init_fn,
            multiprocessing_context=original.multiprocessing_context,
            prefetch_factor=original.prefetch_factor,
        )
        seed = derive_seed(self._plan.seed, epoch)
        batches = seeded_items(loader, seed, first_step) if whole else loader
        for share, batch in zip(shares, batches, strict=True):
            yield Share(batch, own_rows(len(share), self._worker_info)[1] if whole else len(share))

    def _indices(self, epoch: int) -> tuple[list[list[Any]], list[Any]]:
        """Returns this worker's indices for each step, and the indices of a filler."""
        plan, loader = replace(self._plan, epoch=epoch), self._loader
        # Every worker draws the same indices from the user's sampler, and takes its part of them.
        with seeded(derive_seed(plan.seed, epoch)):
            if loader.batch_size is None:
                batches = [list(batch) for batch in loader.batch_sampler or ()]
                filler = next((batch[:1] for batch in batches if batch), [])
                return [batch[plan.rank :: plan.workers] for batch in batches], filler
            order = range(plan.rows) if self._takes_every_row else list(loader.sampler)
        numbers: Iterator[np.ndarray] = (w.rows[b] for w in plan.windows() for b in w.batches)
        return [[order[n] for n in share.tolist()] for share in numbers], list(order[:1])
