"""Input data. Spark and Ray are loaded when something here is first used."""

from importlib import import_module
from typing import Any

from orca.data._blocks.blocks import Blocks
from orca.data._convert.inputs import to_blocks
from orca.data._shards.images import read_images
from orca.data.shard import SharedValue, SparkXShards, XShards

__all__ = [
    "Blocks",
    "SharedValue",
    "SparkXShards",
    "XShards",
    "read_images",
    "spark_df_to_ray_dataset",
    "to_blocks",
]


def __getattr__(name: str) -> Any:
    if name == "spark_df_to_ray_dataset":  # its module loads Ray
        return getattr(import_module("orca.data._convert.ray_datasets"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
