"""Groups of ranked Ray actors, and the pool that shares the cluster's cores between them.

On the driver, `pool` leases a `group`, and each `group.run` is watched by a `call`. In each worker
process, an `actor` runs the function and passes it a `worker`, which sends `messages` back.
"""
