"""A loop's link to the driver, and what goes through it."""

from dataclasses import dataclass
from typing import Any, Protocol

from learn.distributed.channel import Channel
from learn.own_loop.contents import Contents


class Link(Channel, Protocol):
    def flush(self) -> None:
        """Waits, for a bounded time, until the driver has taken all that was sent."""


@dataclass(frozen=True)
class Reported:
    metrics: dict[str, Any]
    contents: Contents | None = None
    checkpoint_ignored: bool = False  # one was given, and not by rank 0


class Stopped(BaseException):
    """Ends the loop when the driver asks. Not an Exception, which the loop might catch."""

    caused_by_peer = True


def leave_if_asked(channel: Channel) -> None:
    if channel.stop_requested():
        raise Stopped("The driver has ended the run.")
