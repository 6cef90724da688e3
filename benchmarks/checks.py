"""Refuses the figures of a contender that did not do the work."""

from collections.abc import Mapping, Sequence

# The contenders shuffle differently, and in a run of a few steps that shows.
_LEAST_SHARE = 0.5


class WorkError(RuntimeError):
    pass


def check_rows(contender: str, counted: int, expected: int, spare: int = 0) -> None:
    """Checks the row count. `spare` rows may be missing, as hand-written loops drop some."""
    if not expected - spare <= counted <= expected:
        raise WorkError(f"{contender} went through {counted:,} rows, and not {expected:,}.")


def check_losses(losses: Mapping[str, Sequence[float]], untrained: float) -> None:
    """Each contender, in each turn, must lower the loss about as far as the best one does."""
    best = min(loss for own in losses.values() for loss in own)
    for contender, own in losses.items():
        for loss in own:
            if not untrained - loss > max(0, _LEAST_SHARE * (untrained - best)):
                raise WorkError(
                    f"{contender} ended at a loss of {loss:.4f}. Untrained it is {untrained:.4f}, "
                    f"and the best contender reached {best:.4f}."
                )


def check_equal_losses(losses: Mapping[str, Sequence[float]], tolerance: float) -> None:
    """Checks that contenders that train one model on the same rows end at about the same loss."""
    values = [loss for own in losses.values() for loss in own]
    if not max(values) <= min(values) * (1 + tolerance):
        raise WorkError(f"The final losses differ by more than {tolerance:.0%}: {dict(losses)}.")
