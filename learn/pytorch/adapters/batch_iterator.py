"""The iterator of batches that an operator's `train_epoch` and `validate` receive."""

from collections.abc import Generator, Iterator
from contextlib import closing, suppress
from typing import Any, Self

# The generator yields a batch. It is sent True if the consumer wants no batch after that one.
Batches = Generator[Any, bool | None, None]


class BatchIterator(Iterator[Any]):
    """Wraps a generator that begins a step before it yields a batch, and ends the step afterwards.

    Taking the next batch therefore ends the step of the previous one, and an operator's own `for`
    loop gets the callbacks, statistics and votes of the stock loop. Leaving the `with` block ends
    a step that is still open.
    """

    def __init__(self, batches: Batches, length: int | None) -> None:
        self._batches, self._length = batches, length
        self._is_in_step = False

    def __next__(self) -> Any:
        self._is_in_step = False
        batch = next(self._batches)
        self._is_in_step = True
        return batch

    def __len__(self) -> int:
        if self._length is None:
            raise TypeError(
                "len() is not available, because the data creator's iterable has no length that "
                "all workers share. Count the batches in your loop, or return a map-style Dataset."
            )
        return self._length

    def finish(self) -> None:
        """Ends the open step of a consumer that has left its loop early."""
        if self._is_in_step:
            self._is_in_step = False
            with suppress(StopIteration):
                self._batches.send(True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: Any) -> None:
        with closing(self._batches):
            if error_type is None:
                self.finish()
