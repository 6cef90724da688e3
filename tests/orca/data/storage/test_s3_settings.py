"""Tests that, without the s3a connector, each `fs.s3a` setting is either applied or refused."""

from types import SimpleNamespace

import pytest
from pyspark import SparkContext

from orca.data import file, storage
from orca.data._storage.hadoop import jvm
from orca.data._storage.s3_settings import S3Settings
from orca.errors import ArgumentError
from tests.orca.data.storage.places import BUCKET

FOR_BUCKET = f"fs.s3a.bucket.{BUCKET}"
PROVIDER = "fs.s3a.aws.credentials.provider"


@pytest.fixture
def settings(mounted, s3, monkeypatch):
    """Returns a function that sets Hadoop settings on a fake SparkContext, which has a real JVM."""
    gateway = jvm.standalone().gateway
    configuration = gateway.jvm.org.apache.hadoop.conf.Configuration()
    java_context = SimpleNamespace(hadoopConfiguration=lambda: configuration)
    context = SimpleNamespace(_gateway=gateway, _jsc=java_context)
    monkeypatch.setattr(SparkContext, "_active_spark_context", context)

    def set_all(given):
        for name, value in given.items():
            configuration.set(name, value)

    return set_all


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("fs.s3a.assumed.role.arn", "arn:aws:iam::123456789012:role/trainer"),
        (f"{FOR_BUCKET}.assumed.role.arn", "arn:aws:iam::123456789012:role/trainer"),
        (PROVIDER, "com.example.OurOwnProvider"),
        (f"{FOR_BUCKET}.encryption.algorithm", "CSE-KMS"),
        ("fs.s3a.server-side-encryption-algorithm", "SSE-C"),
        ("fs.s3a.accesspoint.required", "true"),
    ],
)
def test_a_setting_that_cannot_be_obeyed_is_refused_before_any_request(s3, settings, name, value):
    settings({name: value})
    with pytest.raises(ArgumentError, match=f"sets {name}, .*hadoop-aws"):
        file.exists(f"s3://{BUCKET}/m.pt")
    assert not s3.signatures


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("fs.s3a.encryption.algorithm", "SSE-KMS"),
        (f"{FOR_BUCKET}.server-side-encryption-algorithm", "AES256"),
        ("fs.s3a.acl.default", "BucketOwnerFullControl"),
    ],
)
def test_a_setting_for_writes_refuses_only_those(s3, settings, name, value):
    place = s3.place("s3a", name)
    storage.write(f"{place.url}/m.pt", b"old")
    settings({name: value})
    for write in (
        lambda: storage.write(f"{place.url}/m.pt", b"new"),
        lambda: storage.check_writable(place.url),
    ):
        with pytest.raises(ArgumentError, match=f"sets {name}, .*hadoop-aws"):
            write()
    assert storage.read(f"{place.url}/m.pt") == b"old"
    assert place.files() == {"m.pt": b"old"}


def test_settings_that_do_not_concern_the_request_are_accepted(s3, settings):
    settings(
        {
            "fs.s3a.bucket.other.encryption.algorithm": "SSE-KMS",
            "fs.s3a.assumed.role.arn": "arn:aws:iam::123456789012:role/trainer",
            f"{FOR_BUCKET}.assumed.role.arn": "",
            "fs.s3a.committer.name": "magic",
        }
    )
    storage.write(f"s3://{BUCKET}/accepted/m.pt", b"1")
    assert s3.place("s3", "accepted").files() == {"m.pt": b"1"}


@pytest.mark.parametrize(
    ("provider", "key"),
    [
        ("org.apache.hadoop.fs.s3a.SimpleAWSCredentialsProvider", "sparks-key"),
        ("com.amazonaws.auth.DefaultAWSCredentialsProviderChain", "test-key"),
    ],
)
def test_the_provider_chooses_the_keys(s3, settings, provider, key):
    settings({PROVIDER: provider, "fs.s3a.access.key": "sparks-key", "fs.s3a.secret.key": "secret"})
    assert not file.exists(f"s3://{BUCKET}/absent")
    assert {signature.split("=")[1].split("/")[0] for signature in s3.signatures} == {key}


def test_a_regional_endpoint_is_signed_for_its_region(s3, settings):
    # curl takes every name under localhost for loopback.
    settings({"fs.s3a.endpoint": s3.endpoint.replace("127.0.0.1", "s3.eu-west-3.localhost")})
    assert not file.exists(f"s3://{BUCKET}/regional")
    assert {signature.split("/")[2] for signature in s3.signatures} == {"eu-west-3"}


@pytest.mark.parametrize(
    ("endpoint", "region"),
    [
        ("s3.eu-central-1.amazonaws.com", "eu-central-1"),
        ("https://s3-us-gov-west-1.amazonaws.com", "us-gov-west-1"),
        ("s3.dualstack.cn-north-1.amazonaws.com.cn", "cn-north-1"),
        ("bucket.vpce-1a2b-3c.s3.ap-south-1.vpce.amazonaws.com", "ap-south-1"),
        ("minio.eu-west-1.example.com", "us-east-1"),
    ],
)
def test_the_region_is_read_from_the_endpoints_name(settings, endpoint, region):
    settings({"fs.s3a.endpoint": endpoint})  # No request is made to it.
    assert S3Settings.of(storage.resolve(f"s3://{BUCKET}/m.pt"), jvm.of_spark()).region == region
