"""The cluster modes: one module for each way to start Spark, chosen by `cluster_mode=`.

To add a mode:

1. Add a module to this package with a function `start_spark(settings: Settings)`. It returns a
   context manager that yields the SparkSession and stops it on exit. `standalone.py` is the
   shortest example: it takes the usual Spark settings from `spark_conf.from_settings`, sets
   `spark.master`, and passes them to `ray_context.spark.session.start`.
2. Add a line for it to `MODES`.

The mode finds `master=`, `jars=` and the like in `settings.cluster`, and
`ray_context.runtime.ray_on_spark` starts Ray in the executors of any Spark session.

A few decisions go by `spark.master` instead of the mode, because they also apply to sessions that
orca joins. They treat an unknown cluster manager like Spark's standalone one, so check them if
yours has containers or its own secrets:

- `spark/executors.py` works out how many executors to wait for.
- `spark/session.py` decides whether Spark can authenticate its connections by itself.
- `runtime/memory.py` and `runtime/ray_on_spark.py` work out how much memory Ray may use.
- `modes/submitted.py` completes the settings of a program that spark-submit has started. It limits
  `spark.cores.max` only for a `spark:` master.
"""

import importlib
from types import ModuleType

# Each value of `cluster_mode=`, and the module of this package that starts its Spark session.
MODES = {
    "local": None,  # needs no cluster: see `ray_context.spark.session.start_local`
    "yarn-client": "yarn.session",
    "yarn-cluster": "yarn.session",
    "k8s-client": "kubernetes.session",
    "k8s-cluster": "kubernetes.session",
    "standalone": "standalone",
    "spark-submit": "submitted",
}
# Other spellings that BigDL Orca accepts.
ALIASES = {"yarn": "yarn-client", "k8s": "k8s-client", "bigdl-submit": "spark-submit"}


def load(mode: str) -> ModuleType:
    """Imports the module of a mode. This waits until now because `import orca` loads no Spark."""
    return importlib.import_module(f"{__name__}.{MODES[mode]}")
