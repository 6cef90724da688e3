"""A stage's folder, wherever Spark can write. docs/spark-ml.md describes the format."""

from __future__ import annotations

import hashlib
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from py4j.protocol import Py4JJavaError
from pyspark.ml.util import DefaultParamsReader, DefaultParamsWriter, MLReader, MLWriter
from pyspark.sql import SparkSession

from learn.errors import CheckpointError
from orca.common import OrcaContext
from orca.ml._code import Code
from orca.ml._params import StageParams

FORMAT_VERSION = 1
_CODE = "code.pkl"


@dataclass(frozen=True, kw_only=True)
class Contents:
    """What a stage holds besides its plain Params."""

    code: Code
    files: Mapping[str, bytes]
    facts: Mapping[str, Any]  # JSON


class Writer(MLWriter):
    def __init__(self, stage: StageParams, kind: str, contents: Contents) -> None:
        super().__init__()
        self._stage, self._kind, self._contents = stage, kind, contents

    def save(self, path: str | os.PathLike[str]) -> None:
        super().save(os.fspath(path))

    def saveImpl(self, path: str) -> None:
        stage, contents, folder = self._stage, self._contents, _Folder(self.sparkSession, path)
        if folder.exists():
            raise CheckpointError(f"{path} exists. To replace it, use write().overwrite().save().")
        files = {_CODE: contents.code.content, **contents.files}
        for name, content in files.items():
            folder.write(name, content)
        own = {
            "format": FORMAT_VERSION,
            "kind": self._kind,
            "python": contents.code.python,
            "files": {name: _digest(content) for name, content in files.items()},
            "facts": contents.facts,
        }
        plain = {p.name: v for p, v in stage._paramMap.items() if p.name not in stage._pickled}
        # Last, so that a save which was cut short is no stage.
        DefaultParamsWriter.saveMetadata(stage, path, self.sc, {"orca": own}, plain)


class Reader(MLReader[Any]):
    def __init__(self, kind: str, build: Callable[[Contents, str], StageParams]) -> None:
        super().__init__()
        self._kind, self._build = kind, build

    def load(self, path: str | os.PathLike[str]) -> Any:
        path = os.fspath(path)
        folder = _Folder(self.sparkSession, path)
        if not folder.exists("metadata"):
            raise CheckpointError(f"{path} holds no saved stage. Check the path.")
        metadata = DefaultParamsReader.loadMetadata(path, self.sc)
        own = self._checked(metadata, path)
        files = {name: folder.read(name) for name in own["files"]}
        if changed := [name for name in files if _digest(files[name]) != own["files"][name]]:
            raise CheckpointError(f"{changed[0]} in {path} is damaged. Load another copy.")
        code = Code(files.pop(_CODE), own["python"])
        stage: Any = self._build(Contents(code=code, files=files, facts=own["facts"]), path)
        stage._resetUid(metadata["uid"])
        DefaultParamsReader.getAndSetParams(stage, metadata)
        return stage

    def _checked(self, metadata: dict[str, Any], path: str) -> dict[str, Any]:
        own = metadata.get("orca", {})
        if own.get("format", FORMAT_VERSION) > FORMAT_VERSION:
            raise CheckpointError(f"{path} was saved by a newer orca. Upgrade orca to load it.")
        if own.get("kind") != self._kind:
            found = metadata["class"].rpartition(".")[2]
            raise CheckpointError(f"{path} holds a {found}, not a {self._kind}. Use {found}.load.")
        if not OrcaContext.trust_saved_code:
            raise CheckpointError(
                f"{path} holds the model's code, and loading it runs that code. Set "
                "OrcaContext.trust_saved_code = True if you trust its source."
            )
        return own


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


class _Folder:
    """Through the session's own Hadoop, not orca's storage, so that a path and its credentials
    mean the same for this stage as for the pipeline round it.
    """

    def __init__(self, spark: SparkSession, path: str) -> None:
        session: Any = spark
        self._path_of, self._shown = session._jvm.org.apache.hadoop.fs.Path, path
        with self._reporting("reach"):
            self._root = self._path_of(path)
            settings = session._jsparkSession.sessionState().newHadoopConf()
            self._files = self._root.getFileSystem(settings)

    def exists(self, name: str | None = None) -> bool:
        with self._reporting("reach"):
            return self._files.exists(self._path_of(self._root, name) if name else self._root)

    # By way of local files, since py4j carries bytes slowly, and at most 2 GB of them.

    def write(self, name: str, content: bytes) -> None:
        with self._reporting(f"write {name} in"), self._scratch() as (local, address):
            local.write_bytes(content)
            self._files.copyFromLocalFile(False, False, address, self._path_of(self._root, name))

    def read(self, name: str) -> bytes:
        with self._reporting(f"read {name} in"), self._scratch() as (local, address):
            self._files.copyToLocalFile(False, self._path_of(self._root, name), address, True)
            return local.read_bytes()

    @contextmanager
    def _scratch(self) -> Iterator[tuple[Path, Any]]:
        with tempfile.TemporaryDirectory(prefix="orca-") as folder:
            local = Path(folder, "part")
            yield local, self._path_of(f"file://{local}")

    @contextmanager
    def _reporting(self, action: str) -> Iterator[None]:
        try:
            yield
        except Py4JJavaError as error:
            raise CheckpointError(
                f"Cannot {action} {self._shown}: {error.java_exception.toString()}. Check the "
                "path, and Spark's settings for its store."
            ) from None
