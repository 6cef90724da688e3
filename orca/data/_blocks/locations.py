"""Which of Ray's nodes take a DataFrame's rows, and how workers on others get theirs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import ray

from ray_context import object_store
from ray_context.runtime.node import EXECUTOR_LABEL


class Home(NamedTuple):
    node: str  # Ray's id
    ip: str
    executor: str | None  # the Spark executor that the node runs in
    has_cpus: bool


def live_homes() -> list[Home]:
    return [
        Home(
            n["NodeID"],
            n["NodeManagerAddress"],
            n["Labels"].get(EXECUTOR_LABEL),
            "CPU" in n["Resources"],
        )
        for n in ray.nodes()
        if n["Alive"]
    ]


@dataclass(frozen=True)
class OwnerDealer:
    """Runs in a worker. For each block: its reference, its node and the keeper there."""

    refs: Sequence[Any]
    keepers: Sequence[tuple[str, Any]]

    def is_remote(self, block: int) -> bool:
        return self.keepers[block][0] != ray.get_runtime_context().get_node_id()

    def take_rows(self, block: int, names: list[str], rows: np.ndarray) -> Any:
        return self.keepers[block][1].cut.remote(self.refs[block], names, rows.astype(np.int32))

    def store_locally(self, table: pa.Table) -> Any:
        return object_store.put(table)
