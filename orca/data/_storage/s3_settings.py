"""Translates Spark's `fs.s3a` settings and AWS's variables into settings for Arrow's S3 client."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass, field
from functools import partial

from learn.errors import ArgumentError
from orca.data._storage import hadoop, jvm
from orca.data._storage.location import Location

ADD_THE_CONNECTOR = (
    "Add org.apache.hadoop:hadoop-aws, in the version of Spark's Hadoop, to spark.jars.packages, "
    "and give any endpoint as fs.s3a.endpoint"
)

_PREFIX = "fs.s3a."
_SPARKS_DEFAULT_ENDPOINT = "s3.amazonaws.com"
_REGION_IN_ENDPOINT = re.compile(
    r"[/.]s3(?:-fips|-accesspoint)?[.-](?:dualstack\.)?([a-z]{2,4}(?:-[a-z]+)+-\d+)\."
)
_KEYS = ("access.key", "secret.key", "session.token")
_PROVIDERS = "aws.credentials.provider"
_PROVIDERS_OF_KEYS = ("SimpleAWSCredentialsProvider", "TemporaryAWSCredentialsProvider")
# Arrow's search for credentials begins with the environment too.
_PROVIDERS_LIKE_ARROWS = (
    "EnvironmentVariableCredentialsProvider",
    "DefaultAWSCredentialsProviderChain",
    "DefaultCredentialsProvider",
)
_ENCRYPTION = ("encryption.algorithm", "server-side-encryption-algorithm")
_DECRYPTED_BY_S3 = ("AES256", "SSE-KMS", "DSSE-KMS")

# Arrow's client has no counterpart for these. They decide who makes a request, by which route,
# and how the object is stored. The other settings only tune the connector.
_OF_WRITES = ("acl.default", "create.storage.class", "object.content.encoding", *_ENCRYPTION)
_OF_ALL_REQUESTS = (
    *("assumed.role.arn", "delegation.token.binding", "access.grants.enabled"),
    *("security.credential.provider.path", "signing-algorithm", "custom.signers"),
    *("proxy.host", "endpoint.fips", "accesspoint.arn", "accesspoint.required"),
    *("requester.pays.enabled", "s3.client.factory.impl"),
)
_NAMES = (
    *("endpoint", "endpoint.region", "connection.ssl.enabled", _PROVIDERS),
    *(*_KEYS, *_OF_WRITES, *_OF_ALL_REQUESTS),
)


@dataclass(frozen=True, kw_only=True)
class S3Settings:
    """How Arrow's client reaches a bucket. Without keys, AWS's own search for them applies."""

    bucket: str
    endpoint: str | None
    has_endpoint_from_environment: bool  # which the s3a connector would not read
    region: str | None  # None if AWS must be asked
    keys: tuple[str | None, ...] = field(repr=False)  # key, secret and token
    unsupported: tuple[str, ...]  # the names of Spark's settings that no request would obey
    unsupported_in_writes: tuple[str, ...]

    @staticmethod
    def of(location: Location) -> S3Settings:
        if not location.host or "@" in location.host or ":" in location.host:
            raise ArgumentError(
                f"{location.redacted} must begin with a bucket's name alone: s3://bucket/key. Give "
                "an endpoint as AWS_ENDPOINT_URL, and keys as AWS_ACCESS_KEY_ID and "
                "AWS_SECRET_ACCESS_KEY."
            )
        found = hadoop.ask(partial(_sparks_settings, location.host))
        spark, env = {name: value for name, (_, value) in found.items()}, os.environ.get

        endpoint, from_environment = spark.get("endpoint"), None
        if endpoint in (None, _SPARKS_DEFAULT_ENDPOINT):
            endpoint = from_environment = env("AWS_ENDPOINT_URL_S3") or env("AWS_ENDPOINT_URL")
        region = spark.get("endpoint.region")
        if endpoint:
            if "://" not in endpoint:
                is_plain = spark.get("connection.ssl.enabled", "").lower() == "false"
                endpoint = f"{'http' if is_plain else 'https'}://{endpoint}"
            named = _REGION_IN_ENDPOINT.search(endpoint)
            region = region or (named[1] if named else default_region())

        keys = _keys(spark)
        given = [name for name, value in spark.items() if value.lower() != "false"]
        in_reads = [*_OF_ALL_REQUESTS, *([] if keys else [_PROVIDERS])]
        in_reads += [name for name in _ENCRYPTION if spark.get(name) not in _DECRYPTED_BY_S3]
        return S3Settings(
            bucket=location.host,
            endpoint=endpoint or None,
            has_endpoint_from_environment=bool(from_environment),
            region=region,
            keys=keys or (None, None, None),
            unsupported=tuple(found[name][0] for name in given if name in in_reads),
            unsupported_in_writes=tuple(found[name][0] for name in given if name in _OF_WRITES),
        )


def default_region() -> str:
    return os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION") or "us-east-1"


def _keys(spark: dict[str, str]) -> tuple[str | None, ...] | None:
    """Returns the keys that the connector would use, or None if it would use another identity."""
    sparks = tuple(map(spark.get, _KEYS))
    # The variables are read here, so that renewed keys get a new client.
    variables = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
    environments = tuple(map(os.environ.get, variables))
    given = [keys for keys in (sparks, environments) if keys[0] and keys[1]]
    providers = spark.get(_PROVIDERS) or ",".join(_PROVIDERS_OF_KEYS + _PROVIDERS_LIKE_ARROWS)
    for provider in providers.split(","):
        name = provider.strip().rpartition(".")[2]
        if name in _PROVIDERS_LIKE_ARROWS:
            return environments if environments in given else (None, None, None)
        if name not in _PROVIDERS_OF_KEYS:
            return None
        if given:
            return given[0]
    return None


def _sparks_settings(bucket: str) -> dict[str, tuple[str, str]]:
    """Returns the key and the value of each setting that is not empty. The bucket's own win."""
    if (spark := jvm.of_spark()) is None:
        return {}
    configuration, java = spark.configuration, spark.gateway.jvm
    joined = java.String.join("\n", configuration.getPropsWithPrefix(_PREFIX).keySet())
    present = {_PREFIX + name for name in joined.split("\n")}
    own, found = f"{_PREFIX}bucket.{bucket}.", {}
    for name in _NAMES:
        for key in (_PREFIX + name, own + _PREFIX + name, own + name):
            value = None
            if name in (*_KEYS, *_ENCRYPTION):  # a key store may hold these
                # Spark copies AWS's variables as it starts. They may have been renewed since.
                is_copy = " from AWS_" in "".join(configuration.getPropertySources(key) or ())
                if not is_copy and (secret := configuration.getPassword(key)) is not None:
                    value = java.String(secret).strip()
            elif key in present:
                value = configuration.getTrimmed(key)
            if value is not None:
                found[name] = key, value
    return {name: (key, value) for name, (key, value) in found.items() if value}
