"""Ends a fit whose weights have stopped being finite, before they can be saved."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from learn.errors import NonFiniteError, PeerError


class FiniteCheck:
    """Looks for NaN and infinity in the weights during one fit.

    Reading every weight is too slow for each step. They are read before anything is saved, and
    after a step whose loss is not finite. That loss alone is no failure, because fp16 skips such
    steps.

    Args:
        find: Gives the name of a weight that is not finite, or None.
        step: Gives the number of steps that are finished.
        gather: Gives every worker's value, by rank.
        kept_step: The step of the newest state that the driver has.
    """

    def __init__(
        self,
        find: Callable[[], str | None],
        step: Callable[[], int],
        gather: Callable[[Any], list[Any]],
        kept_step: int,
    ) -> None:
        self._find, self._step, self._gather = find, step, gather
        self._kept_step = kept_step
        self._found: tuple[int, str] | None = None  # the step, and the weight's name
        self._bad_losses = 0  # in consecutive steps
        self._was_nan = False

    @property
    def has_failed(self) -> bool:
        """Whether this worker has found such a weight. It should then vote to stop."""
        return self._found is not None

    def record_snapshot(self) -> None:
        """Records that the driver has been sent a snapshot of the current step."""
        self._kept_step = self._step()

    def after_step(self, loss: float) -> None:
        """Reads the weights after the 1st, 2nd, 4th, ... of consecutive losses that are not finite.

        A loss can stay infinite while the weights are fine, as Keras's mean over the epoch does.
        The count starts again when it turns from infinite to NaN, which broken weights cause.
        """
        if math.isfinite(loss):
            self._bad_losses = 0
            return
        self._bad_losses = self._bad_losses + 1 if math.isnan(loss) == self._was_nan else 1
        self._was_nan = math.isnan(loss)
        if self._bad_losses.bit_count() == 1:
            self.weights_are_finite()

    def weights_are_finite(self) -> bool:
        """Reads this worker's weights, and says whether they have been finite at every reading."""
        if self._found is None and (name := self._find()) is not None:
            self._found = self._step(), name
        return self._found is None

    def raise_if_any_failed(self) -> None:
        """Raises on every worker unless all of them pass. All ranks must call it together."""
        self.weights_are_finite()
        if found := list(filter(None, self._gather(self._found))):
            raise self._error(*min(found))

    @contextmanager
    def explaining_errors(self) -> Iterator[None]:
        """Names the real cause when code such as BCELoss is the first to fail on a NaN."""
        try:
            yield
        except (NonFiniteError, PeerError):
            raise
        except Exception as error:
            self.weights_are_finite()
            if self._found is None:
                raise
            raise self._error(*self._found) from error

    def _error(self, step: int, name: str) -> NonFiniteError:
        return NonFiniteError(
            f"The weights stopped being finite: {name!r} held NaN or infinity after step {step}. "
            f"The estimator keeps its last finite snapshot, which is from step {self._kept_step}. "
            "Lower the learning rate, pass clip_grad_norm=, or scale the features. If you passed "
            "allow_nan=True, the model must replace each NaN before it computes with it."
        )
