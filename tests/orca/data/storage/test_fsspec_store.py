import io
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from orca.data import file, storage
from orca.errors import ArgumentError, CheckpointError
from tests.orca.data.storage.object_store import Bucket, in_bucket


class Tape(MemoryFileSystem):
    """A file system that accepts only sequential writes, and makes each visible at once."""

    protocol = "tape"
    before_write = staticmethod(lambda: None)

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("tape://"))

    def _open(self, path, mode="rb", **arguments):
        stored = super()._open(path, mode, **arguments)

        class Head(io.RawIOBase):
            def write(self, content):
                stored.write(content[:1])
                Tape.before_write()
                return 1 + stored.write(content[1:])

        return stored if mode == "rb" else Head()


@pytest.fixture
def tape(request):
    fsspec.register_implementation("tape", Tape, clobber=True)
    storage.write(path := f"tape://{request.node.name}/m.pt", b"old")
    return path


def test_an_upload_that_is_cut_short_leaves_the_old_file(tape, monkeypatch):
    def cut():
        raise ValueError("a client's own error")

    monkeypatch.setattr(Tape, "before_write", cut)
    with pytest.raises(CheckpointError, match="ValueError: a client's own error"):
        storage.write(tape, b"new")
    assert storage.read(tape) == b"old"
    assert len(Tape().ls(tape.removesuffix("/m.pt"))) == 1


def test_an_upload_that_stalls_times_out(tape, monkeypatch):
    released = threading.Event()
    monkeypatch.setattr(Tape, "before_write", released.wait)
    monkeypatch.setenv("ORCA_STORAGE_TIMEOUT", "1")
    with pytest.raises(CheckpointError, match="no answer in 1 s"):
        storage.write(tape, b"new")
    released.set()
    assert storage.read(tape) == b"old"


def test_a_web_server_is_read_and_not_written(tmp_path):
    (tmp_path / "m.pt").write_bytes(b"published")
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        assert storage.read(f"{url}/m.pt?version=1") == b"published"
        with pytest.raises(CheckpointError, match="read-only"):
            storage.write(f"{url}/m.pt", b"")
        with pytest.raises(CheckpointError, match="No such file"):
            storage.read(f"{url}/missing.pt")
        server.shutdown()


def test_unknown_schemes_and_chains_are_refused():
    for path, message in {
        "hfds://namenode/m.pt": "Neither a running Spark nor fsspec.*Check the scheme",
        "memory://a::b": "as a chain",
        "simplecache::memory://a": "neither a local path nor a single address",
    }.items():
        with pytest.raises(ArgumentError, match=message):
            storage.read(path)


def test_a_listing_shows_what_another_process_has_changed():
    place = in_bucket("changed")
    storage.write(f"{place.url}/1.ckpt", b"1")
    assert file.listdir(place.url) == [f"{place.url}/1.ckpt"]
    Bucket.objects["models/changed/2.ckpt"] = Bucket.objects.pop("models/changed/1.ckpt")
    assert file.listdir(place.url) == [f"{place.url}/2.ckpt"]
