"""Limits the time that a yarn-client program under spark-submit waits in YARN's queue.

Spark waits inside its constructor, in a JVM that we did not start and must not kill. Killing the
application ends that wait.
"""

from __future__ import annotations

import threading
from contextlib import suppress
from typing import Any

from pyspark.sql import SparkSession

from ray_context.errors import ContextError, ResourceError
from ray_context.modes.yarn import hadoop
from ray_context.modes.yarn.application import Application
from ray_context.spark import session


def build(seconds: float, conf: dict[str, Any]) -> SparkSession:
    """Builds the session, or raises ResourceError if it is still queued after `seconds`."""
    application = Application(hadoop.configured(session.jvm(), conf))
    application.largest_container()  # fails sooner than Spark on a dead ResourceManager
    done, reasons = threading.Event(), list[str]()

    def watch() -> None:
        pause = seconds
        while not done.wait(pause):  # repeats, since Spark may not have submitted it yet
            pause = 1.0
            with suppress(ContextError):
                if (report := application.report()) is not None and report.is_waiting:
                    reasons.append(report.explanation())
                    application.end()

    threading.Thread(target=watch, name="orca-yarn-queue", daemon=True).start()
    try:
        return session.build({**conf, **application.conf()})
    except Exception:
        if reasons:
            raise ResourceError(f"Spark did not start in {seconds:g} s. {reasons[0]}") from None
        raise
    finally:
        done.set()
