"""The YARN modes, with the driver on this machine or in a container.

Start reading at `session.py`. It asks YARN and HDFS through `hadoop`, checks the `containers`,
uploads what `shipping` lists to the `staging` folder, and tracks the `application`. In yarn-cluster
mode, `cluster_mode` submits the script and `driver` runs it in the cluster.
"""
