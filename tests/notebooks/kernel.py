"""A real kernel, with a cell's messages as they arrive, and its stop button."""

import ast
import time
from dataclasses import dataclass, field

_CELL_SECONDS = 200


@dataclass
class Cell:
    frames: list = field(default_factory=list)  # each text that a bar has had
    bars: int = 0
    html: str = ""  # of the last frame
    streams: dict = field(default_factory=lambda: {"stdout": "", "stderr": ""})
    result: dict | None = None
    error: dict | None = None
    stopped_after: float | None = None  # seconds from the stop button to the cell's end


class Kernel:
    def __init__(self, manager, client):
        self._manager, self._client = manager, client

    def run(self, code, *, stop_at=None, fails=False):
        """Runs a cell, and presses stop once `stop_at` is true of the progress bar's text."""
        own, cell, pressed = self._client.execute(code, stop_on_error=False), Cell(), None
        deadline = time.monotonic() + _CELL_SECONDS
        while True:
            message = self._client.get_iopub_msg(timeout=max(0, deadline - time.monotonic()))
            kind, content = message["msg_type"], message["content"]
            if message["parent_header"].get("msg_id") != own:
                assert kind == "status", f"output went to another cell: {content}"
            elif kind == "stream":
                cell.streams[content["name"]] += content["text"]
            elif kind in ("display_data", "update_display_data"):
                cell.bars += kind == "display_data"
                cell.frames.append(content["data"]["text/plain"])
                cell.html = content["data"]["text/html"]
                if stop_at and pressed is None and stop_at(cell.frames[-1]):
                    pressed = time.monotonic()
                    self._manager.interrupt_kernel()
            elif kind == "execute_result":
                cell.result = content["data"]
            elif kind == "error":
                assert fails or pressed is not None, "\n".join(content["traceback"])
                cell.error = content
            elif content.get("execution_state") == "idle":
                cell.stopped_after = pressed and time.monotonic() - pressed
                return cell

    def value(self, expression):
        return ast.literal_eval(self.run(f"print(repr({expression}))").streams["stdout"])
