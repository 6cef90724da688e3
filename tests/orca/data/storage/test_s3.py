import random

import pytest

from orca.data import file, storage
from orca.errors import ArgumentError, CheckpointError
from tests.orca.data.storage.places import BUCKET, dead_address


def test_the_three_schemes_are_one_store(s3):
    storage.write(f"s3a://{BUCKET}/schemes/m.pt", b"one")
    assert storage.read(f"s3://{BUCKET}/schemes/m.pt") == b"one"
    assert file.listdir(f"s3n://{BUCKET}/schemes") == [f"s3n://{BUCKET}/schemes/m.pt"]
    assert f"s3://{BUCKET}/schemes" in file.listdir(f"s3://{BUCKET}")


@pytest.mark.parametrize(
    ("mebibytes", "part"),
    [
        (21, 2),
        # An upload is flushed after every 64 MiB. These lose a part before that and one after it.
        pytest.param(65, 6, marks=pytest.mark.slow),
        pytest.param(65, 7, marks=pytest.mark.slow),
    ],
)
def test_an_upload_that_loses_a_part_publishes_nothing(s3, mebibytes, part):
    place = s3.place("s3", f"part-{part}-of-{mebibytes}")
    content = random.Random(0).randbytes(mebibytes << 20)
    storage.write(f"{place.url}/m.pt", b"old")
    s3.denies = lambda environ: f"partNumber={part}" in environ["QUERY_STRING"]
    with pytest.raises(CheckpointError, match=r"Cannot write s3://.*ACCESS_DENIED"):
        storage.write(f"{place.url}/m.pt", content)
    assert s3.denied
    assert place.files() == {"m.pt": b"old"}

    s3.denies = lambda environ: False
    storage.write(f"{place.url}/m.pt", content)
    assert place.files() == {"m.pt": content}


def test_a_bucket_that_is_missing_or_read_only(s3):
    with pytest.raises(CheckpointError, match=r"Cannot write in s3://absent/a.*Check the bucket"):
        storage.check_writable("s3://absent/a")
    with pytest.raises(CheckpointError, match="Check the bucket"):
        file.makedirs("s3://absent/a")
    assert [bucket["Name"] for bucket in s3.client.list_buckets()["Buckets"]] == [BUCKET]
    s3.denies = lambda environ: environ["REQUEST_METHOD"] == "PUT"
    with pytest.raises(CheckpointError, match=r"ACCESS_DENIED.*credentials"):
        storage.check_writable(f"s3://{BUCKET}/read-only")


def test_when_old_files_cannot_be_put_back_the_error_says_where_they_are(s3):
    place = s3.place("s3", "outage")
    storage.write_all({f"{place.url}/{name}": b"old" for name in "ab"})
    s3.denies = lambda environ: s3.denied or ".partial" in environ.get("HTTP_X_AMZ_COPY_SOURCE", "")
    with pytest.raises(CheckpointError, match="could not be put back, and are now at") as caught:
        storage.write_all({f"{place.url}/{name}": b"new" for name in "ab"})
    s3.denies = lambda environ: False
    message = str(caught.value).partition("are now at")[2]
    named = {name: old for name, old in place.files().items() if name in message}
    assert sorted((name[-6:], old) for name, old in named.items()) == [
        (".old.a", b"old"),
        (".old.b", b"old"),
    ]


@pytest.mark.parametrize("kind", ["refusing", pytest.param("silent", marks=pytest.mark.slow)])
def test_an_endpoint_that_does_not_answer(s3, monkeypatch, kind):
    monkeypatch.setenv("ORCA_STORAGE_TIMEOUT", "1")
    with dead_address(kind) as address:
        monkeypatch.setenv("AWS_ENDPOINT_URL_S3", f"http://{address}")
        with pytest.raises(CheckpointError, match=rf"the endpoint \(http://{address}\)"):
            file.exists(f"s3://{BUCKET}/m.pt")


@pytest.mark.parametrize(
    "path", ["s3:///m.pt", "s3://127.0.0.1:9/b/m", "s3a://key:hidden@b/m", "s3://k:a/hidden@b/m"]
)
def test_an_address_begins_with_a_bucket(s3, path):
    with pytest.raises(ArgumentError, match="AWS_ENDPOINT_URL") as caught:
        storage.read(path)
    assert "hidden" not in str(caught.value)
