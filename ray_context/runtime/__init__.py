"""Starts and stops Ray: on this machine, inside Spark's executors, or underneath Spark.

`connection` calls `ray.init`, with the safer defaults of `ray_defaults`. `ray_on_spark` adds a
`node` under a `supervisor` in each executor, sized by `memory` and `gpus`. `spark_on_ray` is the
opposite arrangement. `processes`, `watchdog`, `liveness` and `termination` handle the death of the
driver and of the processes that it started.
"""
