"""Chooses the store that serves a location."""

from learn.errors import ArgumentError
from orca.data._storage.fsspec_store import FsspecStore
from orca.data._storage.hadoop import jvm
from orca.data._storage.hadoop.s3a import S3A_CONNECTOR_CLASS, S3AStore
from orca.data._storage.hadoop.store import HadoopStore
from orca.data._storage.local import LocalStore
from orca.data._storage.location import Location
from orca.data._storage.s3 import S3Store
from orca.data._storage.s3_settings import ADD_CONNECTOR_HINT, S3Settings
from orca.data._storage.store import Store

# The stores that the driver chose, by scheme and host. TaskAccess fills this inside a Spark task.
STORES_FROM_DRIVER: dict[tuple[str, str], Store] = {}

_S3_SCHEMES = ("s3", "s3a", "s3n")
_HADOOP_SCHEMES = ("hdfs", "viewfs", "webhdfs", "swebhdfs", "ofs", "o3fs")
# Hadoop has clients for these too, but fsspec's are more complete.
_FSSPEC_SCHEMES = ("http", "https", "ftp", "sftp")


def store_for(location: Location) -> Store:
    """Returns the store for a location.

    The choice is not cached, because it depends on whether Spark is running and on its settings.
    """
    scheme = location.scheme
    if location.is_local:
        return LocalStore()
    if store := STORES_FROM_DRIVER.get((scheme, location.host)):
        return store
    if scheme in _FSSPEC_SCHEMES:
        return FsspecStore(location)
    spark = jvm.of_spark()
    if scheme in _HADOOP_SCHEMES:
        return HadoopStore(location, spark or jvm.standalone())
    connector = spark.connector_class(scheme) if spark else None
    # A platform may have its own connector for s3://, as EMR does. That one is used like any other.
    if scheme in _S3_SCHEMES and connector in (None, S3A_CONNECTOR_CLASS):
        return _s3_store(location, spark)
    # Spark's connector is preferred to fsspec, because the session holds its credentials.
    return HadoopStore(location, spark) if spark and connector else FsspecStore(location)


def _s3_store(location: Location, spark: jvm.Jvm | None) -> Store:
    settings = S3Settings.of(location, spark)
    has_connector = spark is not None and spark.connector_class("s3a") == S3A_CONNECTOR_CLASS
    if spark and has_connector and not settings.has_endpoint_from_environment:
        return S3AStore(location, spark)
    return S3Store(settings)


def address_for_spark(location: Location) -> str:
    """Returns the address for a file or folder that Spark itself is to read or write."""
    if location.is_local:  # Without a scheme, Spark would look on its default file system.
        return f"file://{location.path}"
    store = store_for(location)
    if isinstance(store, S3AStore):
        return f"s3a://{location.host}{location.path}"
    if isinstance(store, S3Store):
        remedy = ADD_CONNECTOR_HINT
    elif (spark := jvm.of_spark()) and spark.connector_class(location.scheme):
        return str(location)
    else:
        remedy = "Add the store's Hadoop connector to spark.jars or spark.jars.packages"
    raise ArgumentError(
        f"Spark's executors must reach {location.redacted} themselves, and this session has no "
        f"connector for it. {remedy}."
    )
