"""Tests S3 through Hadoop's real s3a connector, against moto. `make test-s3a` fetches its jars."""

import random
import uuid

import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

from orca import OrcaContext, init_orca_context, stop_orca_context
from orca.data import XShards, storage
from orca.data.pandas import read_csv
from orca.errors import CheckpointError
from tests.orca.data.pandas.helpers import concat_shards
from tests.orca.data.storage import fetch
from tests.orca.data.storage.contract import *  # noqa: F403
from tests.orca.data.storage.places import BUCKET

pytestmark = [pytest.mark.s3a, pytest.mark.slow, pytest.mark.usefixtures("spark")]

KEY_PROVIDER = "org.apache.hadoop.fs.s3a.SimpleAWSCredentialsProvider"


@pytest.fixture(scope="module")
def spark(s3_server):
    if not all(jar.exists() for jar in fetch.JARS):
        pytest.fail(
            "The connector is missing. Run: python -m tests.orca.data.storage.fetch", pytrace=False
        )
    settings = {
        "endpoint": s3_server.endpoint,
        "endpoint.region": "us-east-1",
        "path.style.access": "true",
        "aws.credentials.provider": KEY_PROVIDER,
        "assumed.role.sts.endpoint": s3_server.endpoint,
        "assumed.role.sts.endpoint.region": "us-east-1",
        "multipart.size": "5M",
    }
    conf = {f"spark.hadoop.fs.s3a.{name}": value for name, value in settings.items()}
    conf |= {"spark.jars": ",".join(map(str, fetch.JARS)), "spark.ui.enabled": False}
    init_orca_context(cluster_mode="local", cores=1, conf=conf)
    yield OrcaContext.get_spark_session()
    stop_orca_context()


@pytest.fixture
def place(s3):
    return s3.place("s3", uuid.uuid4().hex)


def test_writes_are_encrypted_as_the_session_now_says(s3, hadoop_settings):
    storage.write(f"s3a://{BUCKET}/encrypted/before", b"1")
    # The SDK sends the name of a KMS key only over TLS, which this server lacks.
    hadoop_settings({f"fs.s3a.bucket.{BUCKET}.encryption.algorithm": "AES256"})
    storage.write(f"s3a://{BUCKET}/encrypted/one", b"1")
    storage.write_all({f"s3n://{BUCKET}/encrypted/{name}": b"1" for name in ("a", "b")})
    methods = [
        s3.client.head_object(Bucket=BUCKET, Key=f"encrypted/{name}").get("ServerSideEncryption")
        for name in ("before", "one", "a", "b")
    ]
    assert methods == [None, "AES256", "AES256", "AES256"]


def test_the_driver_and_the_tasks_assume_the_sessions_role(s3, place, hadoop_settings):
    provider = "org.apache.hadoop.fs.s3a.auth.AssumedRoleCredentialProvider"
    role = "arn:aws:iam::123456789012:role/trainer"
    hadoop_settings({"fs.s3a.aws.credentials.provider": provider, "fs.s3a.assumed.role.arn": role})
    frame = pd.DataFrame({"a": [1, 2]})
    storage.write(f"{place.url}/a.csv", frame.to_csv(index=False).encode())
    assert_frame_equal(concat_shards(read_csv(place.url).collect()), frame)
    to_s3 = [signature for signature in s3.signatures if "/sts/" not in signature]
    assert to_s3
    assert all("Credential=ASIA" in signature for signature in to_s3)  # a role's temporary key


def test_saved_shards(place):
    XShards.partition(np.arange(4), 1).save_pickle(f"{place.url}/shards")
    assert XShards.load_pickle(f"{place.url}/shards").collect()[0].tolist() == [0, 1, 2, 3]


def test_an_upload_that_loses_a_part_publishes_nothing(s3, place):
    storage.write(f"{place.url}/m.pt", b"old")
    s3.denies = lambda environ: "partNumber=2" in environ["QUERY_STRING"]
    with pytest.raises(CheckpointError, match=r"Cannot write s3://.*Access ?Denied.*s3a connector"):
        storage.write(f"{place.url}/m.pt", random.Random(0).randbytes(11 << 20))
    assert s3.denied
    assert place.files() == {"m.pt": b"old"}
