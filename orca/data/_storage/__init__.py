"""The stores behind `orca.data.storage`, and the choice between them."""

from learn.errors import ArgumentError
from orca.data._storage import hadoop, other, s3, s3_settings, s3a
from orca.data._storage.local import LocalStore
from orca.data._storage.location import Location
from orca.data._storage.store import Store

# In a Spark task, the stores that the driver has chosen, by scheme and host.
DRIVERS_STORES: dict[tuple[str, str], Store] = {}

_S3_SCHEMES = ("s3", "s3a", "s3n")


def store_of(location: Location) -> Store:
    """Asked anew for each operation, since Spark comes and goes, and its settings with it."""
    if location.is_local:
        return LocalStore()
    if store := DRIVERS_STORES.get((location.scheme, location.host)):
        return store
    # A platform may have a connector of its own for s3://, as EMR has.
    if location.scheme in _S3_SCHEMES and hadoop.connector(location.scheme) in (None, s3a.CLASS):
        settings = s3_settings.S3Settings.of(location)
        if hadoop.connector("s3a") == s3a.CLASS and not settings.has_endpoint_from_environment:
            return s3a.S3AStore(location)
        return s3.S3Store(settings)
    if hadoop.serves(location.scheme):
        return hadoop.HadoopStore(location)
    return other.FsspecStore(location)


def address_for_spark(location: Location) -> str:
    """Returns the address for a file or folder that Spark itself is to read or write."""
    if location.is_local:  # without a scheme, Spark would look on its default file system
        return f"file://{location.path}"
    store = store_of(location)
    if isinstance(store, s3a.S3AStore):
        return f"s3a://{location.host}{location.path}"
    if isinstance(store, s3.S3Store):
        remedy = s3_settings.ADD_THE_CONNECTOR
    elif hadoop.connector(location.scheme) is None:
        remedy = "Add the store's Hadoop connector to spark.jars or spark.jars.packages"
    else:
        return str(location)
    raise ArgumentError(
        f"Spark's executors must reach {location.redacted} themselves, and this session has no "
        f"connector for it. {remedy}."
    )
