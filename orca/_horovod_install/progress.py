"""Shows the percentages in make's output, as a bar on a terminal and as lines elsewhere."""

import re
import time
from typing import TextIO

from tqdm import tqdm

_PERCENT = re.compile(r"^\s*\[ *(\d+)%\]", re.MULTILINE)


class BuildProgress:
    def __init__(self, stream: TextIO, seconds_between_lines: float = 30) -> None:
        self._stream = stream
        self._interval = seconds_between_lines
        self._started_at = self._shown_at = time.monotonic()
        self._percent = 0
        self._partial_line = ""
        self._bar = None
        if stream.isatty():
            # It shows no time left, because the last few files take the longest.
            layout = "Compiling {percentage:3.0f}%|{bar}| {elapsed}"
            self._bar = tqdm(total=100, file=stream, bar_format=layout, miniters=0, mininterval=1)

    def feed(self, output: str) -> None:
        lines, _, self._partial_line = (self._partial_line + output).rpartition("\n")
        # Parallel jobs report out of order.
        self._percent = max([self._percent, *map(int, _PERCENT.findall(lines))])
        if self._bar is not None:
            self._bar.update(self._percent - self._bar.n)
        elif (now := time.monotonic()) - self._shown_at >= self._interval:
            self._shown_at = now
            elapsed = tqdm.format_interval(now - self._started_at)
            print(f"Compiling: {self._percent}% after {elapsed}", file=self._stream, flush=True)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
