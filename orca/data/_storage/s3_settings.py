"""Translates Spark's `fs.s3a` settings and AWS's variables into settings for pyarrow's S3 client.

Throughout, a setting's "name" is its Hadoop key without "fs.s3a." and without any bucket.
"""

from __future__ import annotations

import os
import re
from dataclasses import dataclass, field
from functools import partial

from learn.errors import ArgumentError
from orca.data._storage.hadoop import jvm
from orca.data._storage.location import Location

# The access key, the secret key and the session token.
Credentials = tuple[str | None, ...]

ADD_CONNECTOR_HINT = (
    "Add org.apache.hadoop:hadoop-aws, in the version of Spark's Hadoop, to spark.jars.packages, "
    "and give any endpoint as fs.s3a.endpoint"
)

_PREFIX = "fs.s3a."
_SPARK_DEFAULT_ENDPOINT = "s3.amazonaws.com"
_REGION_IN_ENDPOINT = re.compile(
    r"[/.]s3(?:-fips|-accesspoint)?[.-](?:dualstack\.)?([a-z]{2,4}(?:-[a-z]+)+-\d+)\."
)

_CREDENTIAL_SETTINGS = ("access.key", "secret.key", "session.token")
_CREDENTIAL_VARIABLES = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
_NO_CREDENTIALS: Credentials = (None, None, None)  # pyarrow then uses AWS's default chain.
_PROVIDER_SETTING = "aws.credentials.provider"
_PLAIN_KEY_PROVIDERS = ("SimpleAWSCredentialsProvider", "TemporaryAWSCredentialsProvider")
# These look in the environment first, as pyarrow does.
_DEFAULT_CHAIN_PROVIDERS = (
    "EnvironmentVariableCredentialsProvider",
    "DefaultAWSCredentialsProviderChain",
    "DefaultCredentialsProvider",
)

_ENCRYPTION_SETTINGS = ("encryption.algorithm", "server-side-encryption-algorithm")
_ALGORITHMS_THAT_S3_DECRYPTS = ("AES256", "SSE-KMS", "DSSE-KMS")

# pyarrow has no equivalent of these settings. They decide how an object is stored, who makes a
# request and by which route, so they must not be ignored. All other settings only tune s3a.
_UNSUPPORTED_IN_WRITES = (
    *("acl.default", "create.storage.class", "object.content.encoding"),
    *_ENCRYPTION_SETTINGS,
)
_UNSUPPORTED = (
    *("assumed.role.arn", "delegation.token.binding", "access.grants.enabled"),
    *("security.credential.provider.path", "signing-algorithm", "custom.signers"),
    *("proxy.host", "endpoint.fips", "accesspoint.arn", "accesspoint.required"),
    *("requester.pays.enabled", "s3.client.factory.impl"),
)
_ALL_SETTINGS = (
    *("endpoint", "endpoint.region", "connection.ssl.enabled", _PROVIDER_SETTING),
    *(*_CREDENTIAL_SETTINGS, *_UNSUPPORTED_IN_WRITES, *_UNSUPPORTED),
)


@dataclass(frozen=True, kw_only=True)
class S3Settings:
    """Holds what pyarrow's client needs to reach one bucket."""

    bucket: str
    endpoint: str | None
    has_endpoint_from_environment: bool  # The s3a connector would not see such an endpoint.
    region: str | None  # None if AWS must be asked for it
    credentials: Credentials = field(repr=False)
    # The Hadoop keys that the session sets and that pyarrow cannot apply.
    unsupported: tuple[str, ...]
    unsupported_in_writes: tuple[str, ...]

    @staticmethod
    def of(location: Location, spark: jvm.Jvm | None) -> S3Settings:
        """Collects the settings for the location's bucket. Spark's override the environment's."""
        if not location.host or "@" in location.host or ":" in location.host:
            raise ArgumentError(
                f"{location.redacted} must begin with a bucket's name alone: s3://bucket/key. Give "
                "an endpoint as AWS_ENDPOINT_URL, and keys as AWS_ACCESS_KEY_ID and "
                "AWS_SECRET_ACCESS_KEY."
            )
        settings = jvm.call(partial(_read_settings, spark, location.host)) if spark else {}
        values = {name: value for name, (_, value) in settings.items()}
        keys = {name: key for name, (key, value) in settings.items() if value.lower() != "false"}

        endpoint, environment_endpoint = values.get("endpoint"), None
        if endpoint in (None, _SPARK_DEFAULT_ENDPOINT):
            environment_endpoint = os.getenv("AWS_ENDPOINT_URL_S3") or os.getenv("AWS_ENDPOINT_URL")
            endpoint = environment_endpoint
        region = values.get("endpoint.region")
        if endpoint:
            if "://" not in endpoint:
                uses_tls = values.get("connection.ssl.enabled", "").lower() != "false"
                endpoint = f"{'https' if uses_tls else 'http'}://{endpoint}"
            match = _REGION_IN_ENDPOINT.search(endpoint)
            region = region or (match[1] if match else default_region())

        unsupported = set(_UNSUPPORTED)
        if (credentials := _credentials(values)) is None:
            unsupported.add(_PROVIDER_SETTING)
        for name in _ENCRYPTION_SETTINGS:
            if values.get(name) not in _ALGORITHMS_THAT_S3_DECRYPTS:
                unsupported.add(name)
        return S3Settings(
            bucket=location.host,
            endpoint=endpoint or None,
            has_endpoint_from_environment=bool(environment_endpoint),
            region=region,
            credentials=credentials or _NO_CREDENTIALS,
            unsupported=tuple(keys[name] for name in keys if name in unsupported),
            unsupported_in_writes=tuple(
                keys[name] for name in keys if name in _UNSUPPORTED_IN_WRITES
            ),
        )


def default_region() -> str:
    return os.getenv("AWS_REGION") or os.getenv("AWS_DEFAULT_REGION") or "us-east-1"


def _credentials(values: dict[str, str]) -> Credentials | None:
    """Returns the credentials that s3a would use, or None if pyarrow cannot take that identity."""
    from_spark = tuple(map(values.get, _CREDENTIAL_SETTINGS))
    # pyarrow could read the variables itself, but then renewed keys would not get a new client.
    from_environment = tuple(map(os.environ.get, _CREDENTIAL_VARIABLES))
    candidates = [keys for keys in (from_spark, from_environment) if keys[0] and keys[1]]
    default_providers = ",".join(_PLAIN_KEY_PROVIDERS + _DEFAULT_CHAIN_PROVIDERS)
    for provider in values.get(_PROVIDER_SETTING, default_providers).split(","):
        class_name = provider.strip().rpartition(".")[2]
        if class_name in _DEFAULT_CHAIN_PROVIDERS:
            return from_environment if from_environment in candidates else _NO_CREDENTIALS
        if class_name not in _PLAIN_KEY_PROVIDERS:
            return None
        if candidates:
            return candidates[0]
    return None


def _read_settings(spark: jvm.Jvm, bucket: str) -> dict[str, tuple[str, str]]:
    """Returns the Hadoop key and the value of each setting that is not empty, by its name.

    A key for this bucket, `fs.s3a.bucket.BUCKET.NAME`, overrides the general one.
    """
    configuration, java = spark.configuration, spark.gateway.jvm
    # Joining the names in the JVM fetches them all in one round trip.
    names = java.String.join("\n", configuration.getPropsWithPrefix(_PREFIX).keySet())
    existing_keys = {_PREFIX + name for name in names.split("\n")}
    bucket_prefix = f"{_PREFIX}bucket.{bucket}."
    settings = {}
    for name in _ALL_SETTINGS:
        for key in (_PREFIX + name, bucket_prefix + _PREFIX + name, bucket_prefix + name):
            if name in (*_CREDENTIAL_SETTINGS, *_ENCRYPTION_SETTINGS):  # A key store may hold it.
                # Spark copies AWS's variables as it starts, and they may have been renewed since.
                is_copy = " from AWS_" in "".join(configuration.getPropertySources(key) or ())
                if not is_copy and (secret := configuration.getPassword(key)) is not None:
                    settings[name] = key, java.String(secret).strip()
            elif key in existing_keys and (value := configuration.getTrimmed(key)) is not None:
                settings[name] = key, value
    return {name: (key, value) for name, (key, value) in settings.items() if value}
