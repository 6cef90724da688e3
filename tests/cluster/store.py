"""Looks into Ray's object store."""

import pyarrow as pa
import ray
from ray._private.internal_api import get_memory_info_reply, get_state_from_address

from orca import OrcaContext
from tests.waiting import eventually


def table_of(blocks):
    return pa.concat_tables([blocks.schema.empty_table(), *ray.get(list(blocks.refs), timeout=60)])


def stats():
    OrcaContext.get_ray_context()  # Otherwise Ray may start by itself, without our settings.
    state = get_state_from_address(ray.get_runtime_context().gcs_address)
    return get_memory_info_reply(state).store_stats


def used_bytes():
    return stats().object_store_bytes_used


def drains_to(level):
    return eventually(lambda: used_bytes() <= level)
