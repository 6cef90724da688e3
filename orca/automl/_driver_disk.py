"""A pyarrow file system through which trials on any node write checkpoints to the driver's disk.

In orca a local path always refers to the driver's disk, but Tune would resolve it on each trial's
own node. Tune pickles the file system into an experiment's state, so this module's path and the
name of `_Handler` are part of a stored format.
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

_TIMEOUT_SECONDS = 600.0


def driver_disk(node: str) -> fs.FileSystem:
    """Returns the file system of the Ray node with this id."""
    return fs.PyFileSystem(_Handler(node))


@dataclass(frozen=True)
class _Handler(fs.FileSystemHandler):
    """Runs each file operation as a Ray task on the driver's node."""

    node: str

    def _call(self, method: str, *args: Any, **kwargs: Any) -> Any:
        if self._is_local():
            return _run_on_disk(method, *args, **kwargs)
        on_driver = NodeAffinitySchedulingStrategy(self.node, soft=False)
        task = ray.remote(_run_on_disk).options(num_cpus=0, scheduling_strategy=on_driver)
        return ray.get(task.remote(method, *args, **kwargs), timeout=_TIMEOUT_SECONDS)

    def _is_local(self) -> bool:
        """Returns whether this process is on the driver's node.

        That is assumed once the node has left Ray, so that a later driver can read the checkpoints.
        """
        if not ray.is_initialized() or ray.get_runtime_context().get_node_id() == self.node:
            return True
        return all(node["NodeID"] != self.node for node in ray.nodes())

    copy_file = partialmethod(_call, "copy_file")
    delete_dir = partialmethod(_call, "delete_dir")
    delete_dir_contents = partialmethod(_call, "delete_dir_contents")
    delete_file = partialmethod(_call, "delete_file")
    move = partialmethod(_call, "move")

    def get_type_name(self) -> str:
        return "orca-driver"

    def normalize_path(self, path: str) -> str:
        return path

    def create_dir(self, path: str, recursive: bool) -> None:
        self._call("create_dir", path, recursive=recursive)

    def get_file_info(self, paths: list[str]) -> list[fs.FileInfo]:
        return [fs.FileInfo(**info) for info in self._call("describe", paths)]

    def get_file_info_selector(self, selector: fs.FileSelector) -> list[fs.FileInfo]:
        fields = selector.base_dir, selector.allow_not_found, selector.recursive
        return [fs.FileInfo(**info) for info in self._call("describe", fields)]

    def open_input_file(self, path: str) -> pa.NativeFile:
        return pa.BufferReader(self._call("read", path))

    open_input_stream = open_input_file

    def open_output_stream(self, path: str, metadata: Any) -> pa.NativeFile:
        return pa.PythonFile(_Upload(partial(self._call, "write", path, "wb")), "w")

    def open_append_stream(self, path: str, metadata: Any) -> pa.NativeFile:
        return pa.PythonFile(_Upload(partial(self._call, "write", path, "ab")), "w")

    def delete_root_dir_contents(self) -> None:
        raise PermissionError("Tune is not allowed to empty the driver's root folder.")


class _Upload(io.BytesIO):
    """Buffers a file, and sends its whole content when it is closed."""

    def __init__(self, send: Callable[[bytes], None]) -> None:
        super().__init__()
        self._send = send

    def close(self) -> None:
        if not self.closed:
            content = self.getvalue()
            super().close()
            self._send(content)


def _run_on_disk(method: str, target: Any, *args: Any, **kwargs: Any) -> Any:
    disk = fs.LocalFileSystem()
    if method == "read":
        with open(target, "rb") as file:
            return file.read()
    if method == "write":
        with open(target, args[0]) as file:
            return file.write(args[1])
    if method == "describe":  # Arrow's FileSelector and FileInfo cannot be pickled.
        infos = disk.get_file_info(fs.FileSelector(*target) if type(target) is tuple else target)
        return [{"path": f.path, "type": f.type, "size": f.size, "mtime": f.mtime} for f in infos]
    return getattr(disk, method)(target, *args, **kwargs)
