import os
import signal

import pytest
from hypothesis import settings

# In a JVM that lives for a minute, the optimising compiler costs more than it saves.
BRIEF_JVM = "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC"
os.environ.setdefault("SPARK_SUBMIT_OPTS", BRIEF_JVM)
os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"

# A shell starts background jobs with it ignored, and the tests of Ctrl-C need it.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("repeatable", derandomize=True, deadline=None, database=None)
settings.load_profile("repeatable")

# Their logic is tested without Spark, and each would start one more in `make test`.
QUICK_WITHOUT_SPARK = ("automl", "readers", "shards", "train")


@pytest.hookimpl(tryfirst=True)  # before -m deselects
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.parent.name in QUICK_WITHOUT_SPARK and "spark" in item.fixturenames:
            item.add_marker(pytest.mark.slow)
