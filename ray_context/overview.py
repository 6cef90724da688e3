"""What a context shows of itself. It looks at what runs, and starts and waits for nothing."""

from __future__ import annotations

from contextlib import suppress
from typing import TYPE_CHECKING

import pyspark
import ray
from py4j.protocol import Py4JError

from ray_context.runtime import liveness, local_ray, spark_on_ray
from ray_context.spark import session
from ray_context.summary_table import SummaryTable, counted

if TYPE_CHECKING:
    from ray_context.context import RayContext

_TITLE = "Orca context"


def table_of(context: RayContext) -> SummaryTable:
    if context is not type(context)._active:
        return SummaryTable(_TITLE, {"state": "stopped"})
    sc, has_ray = session.live_context(), ray.is_initialized()
    rows = {"runtime": context.runtime, "Spark": "not started", "Ray": "not started"}
    if liveness.is_lost():
        has_ray, rows["Ray"] = False, "died; call init_orca_context again"
    links = {}
    if sc is not None:
        where = "Ray" if spark_on_ray.is_raydp(sc) else sc.master
        rows["Spark"] = f"{pyspark.__version__}, on {where}"
        with suppress(Py4JError, OSError):  # its JVM may have died
            links["Spark UI"] = sc.uiWebUrl
    if has_ray:
        rows["Ray"] = f"{ray.__version__}, at {ray.get_runtime_context().gcs_address}"
        with suppress(AttributeError):  # Ray has no public way to ask
            host = ray._private.worker.get_dashboard_url()
            links["Ray dashboard"] = host and f"http://{host}"
    if cores := local_ray.node_cpus() if has_ray else _planned_cores(context):
        rows |= {"nodes": str(len(cores)), "cores": str(sum(cores))}
    workers = sum(len(lease.group.places) for lease in list(context._groups._leases))
    rows["running"] = counted(workers if has_ray else 0, "worker")
    return SummaryTable(_TITLE, rows, {name: address for name, address in links.items() if address})


def _planned_cores(context: RayContext) -> list[int]:
    """Of each node that Ray is to have, where that is known already."""
    settings, layout, sc = context._settings, context._layout, session.live_context()
    if layout is not None:
        return [layout.cores] * layout.nodes
    if settings.ray.address or settings.is_for_a_cluster or (sc and not session.is_local(sc)):
        return []
    return [settings.node_cores or context._local_cores]
