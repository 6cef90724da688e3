"""Reaches HDFS and Hadoop's other file systems through py4j, so that no libhdfs is needed."""
