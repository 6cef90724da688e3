"""The driver's disk as a file system that works on every node, for Tune's checkpoints.

In orca a local path is the driver's. Tune would look for it on each trial's own node.
"""

import io
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, partialmethod
from typing import Any

import pyarrow as pa
import ray
from pyarrow import fs
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

_ANSWER_SECONDS = 600.0


def driver_disk(node: str) -> fs.FileSystem:
    return fs.PyFileSystem(_Handler(node))


@dataclass(frozen=True)
class _Handler(fs.FileSystemHandler):
    node: str

    def _do(self, method: str, *args: Any, **named: Any) -> Any:
        if self._is_here():
            return _on_disk(method, *args, **named)
        there = NodeAffinitySchedulingStrategy(self.node, False)
        task = ray.remote(_on_disk).options(num_cpus=0, scheduling_strategy=there)
        return ray.get(task.remote(method, *args, **named), timeout=_ANSWER_SECONDS)

    def _is_here(self) -> bool:
        """Also for a later driver, which reads the checkpoints after that Ray has gone."""
        if not ray.is_initialized() or ray.get_runtime_context().get_node_id() == self.node:
            return True
        return all(node["NodeID"] != self.node for node in ray.nodes())

    copy_file = partialmethod(_do, "copy_file")
    delete_dir = partialmethod(_do, "delete_dir")
    delete_dir_contents = partialmethod(_do, "delete_dir_contents")
    delete_file = partialmethod(_do, "delete_file")
    move = partialmethod(_do, "move")

    def get_type_name(self) -> str:
        return "orca-driver"

    def normalize_path(self, path: str) -> str:
        return path

    def create_dir(self, path: str, recursive: bool) -> None:
        self._do("create_dir", path, recursive=recursive)

    def get_file_info(self, paths: list[str]) -> list[fs.FileInfo]:
        return [fs.FileInfo(**info) for info in self._do("describe", paths)]

    def get_file_info_selector(self, selector: fs.FileSelector) -> list[fs.FileInfo]:
        asked = selector.base_dir, selector.allow_not_found, selector.recursive
        return [fs.FileInfo(**info) for info in self._do("describe", asked)]

    def open_input_file(self, path: str) -> pa.NativeFile:
        return pa.BufferReader(self._do("read", path))

    open_input_stream = open_input_file

    def open_output_stream(self, path: str, metadata: Any) -> pa.NativeFile:
        return pa.PythonFile(_Upload(partial(self._do, "write", path, "wb")), "w")

    def open_append_stream(self, path: str, metadata: Any) -> pa.NativeFile:
        return pa.PythonFile(_Upload(partial(self._do, "write", path, "ab")), "w")

    def delete_root_dir_contents(self) -> None:
        raise PermissionError("The driver's root folder is not Tune's to empty.")


class _Upload(io.BytesIO):
    def __init__(self, send: Callable[[bytes], None]) -> None:
        super().__init__()
        self._send = send

    def close(self) -> None:
        if not self.closed:
            content = self.getvalue()
            super().close()
            self._send(content)


def _on_disk(method: str, target: Any, *args: Any, **named: Any) -> Any:
    disk = fs.LocalFileSystem()
    if method == "read":
        with open(target, "rb") as file:
            return file.read()
    if method == "write":
        with open(target, args[0]) as file:
            return file.write(args[1])
    if method == "describe":  # Arrow's selectors and descriptions cannot be pickled
        found = disk.get_file_info(fs.FileSelector(*target) if type(target) is tuple else target)
        return [{"path": f.path, "type": f.type, "size": f.size, "mtime": f.mtime} for f in found]
    return getattr(disk, method)(target, *args, **named)
