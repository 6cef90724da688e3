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
        find: Returns the name of a weight that is not finite, or None.
        step: Returns the number of finished steps.
        gather: The all-gather of Python objects.
        snapshot_step: The step of the newest snapshot that the driver has.
    """

    def __init__(
        self,
        find: Callable[[], str | None],
        step: Callable[[], int],
        gather: Callable[[Any], list[Any]],
        snapshot_step: int,
    ) -> None:
        self._find, self._step, self._all_gather = find, step, gather
        self._snapshot_step = snapshot_step
        self._failure: tuple[int, str] | None = None  # the step, and the weight's name
        self._bad_losses = 0  # how many consecutive steps have had a loss that is not finite
        self._was_nan = False

    @property
    def has_failed(self) -> bool:
        """Whether this worker has found such a weight. It should then vote to stop."""
        return self._failure is not None

    def record_snapshot(self) -> None:
        """Records that the driver has been sent a snapshot of the current step."""
        self._snapshot_step = self._step()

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
        """Checks this worker's weights, and returns whether every check so far has passed."""
        if self._failure is None and (name := self._find()) is not None:
            self._failure = self._step(), name
        return self._failure is None

    def raise_if_any_failed(self) -> None:
        """Raises on every worker if any worker's check fails. All ranks must call it together."""
        self.weights_are_finite()
        if found := list(filter(None, self._all_gather(self._failure))):
            raise self._error(*min(found))

    @contextmanager
    def explaining_errors(self) -> Iterator[None]:
        """Replaces an error of the block with a NonFiniteError if the weights are not finite.

        That names the real cause when code such as BCELoss is the first to fail on a NaN.
        """
        try:
            yield
        except (NonFiniteError, PeerError):
            raise
        except Exception as error:
            self.weights_are_finite()
            if self._failure is None:
                raise
            raise self._error(*self._failure) from error

    def _error(self, step: int, name: str) -> NonFiniteError:
        return NonFiniteError(
            f"The weights stopped being finite: {name!r} held NaN or infinity after step {step}. "
            "The estimator keeps its last finite snapshot, which is from step "
            f"{self._snapshot_step}. Lower the learning rate, pass clip_grad_norm=, or scale the "
            "features. If you passed allow_nan=True, the model must replace each NaN before it "
            "computes with it."
        )
