"""Sets up each kind of store, with a way to inspect its files that does not go through orca."""

import logging
import os
import socket
import threading
from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import dataclass, field
from xml.etree import ElementTree

import pytest

from orca.data._storage.hadoop import jvm

BUCKET = "models"
KEYS = {"AWS_ACCESS_KEY_ID": "test-key", "AWS_SECRET_ACCESS_KEY": "test-secret"}


@dataclass(frozen=True)
class Place:
    """An empty folder on some store."""

    url: str
    files: Callable  # returns {relative path: content}, including hidden files


def on_disk(url, folder):
    def files():
        # Hadoop stores its checksums in .crc files.
        found = (f for f in folder.rglob("*") if f.is_file() and f.suffix != ".crc")
        return {str(file.relative_to(folder)): file.read_bytes() for file in found}

    return Place(url, files)


def in_memory(name):
    import fsspec

    def files():
        stored, start = fsspec.filesystem("memory").store, f"/{name}/"
        return {k.removeprefix(start): f.getvalue() for k, f in stored.items() if start in k}

    return Place(f"memory:///{name}", files)


@dataclass
class S3:
    """Controls moto's server. It denies and records the requests for which `denies` is true."""

    endpoint: str = ""
    client: object = None
    denies: Callable = lambda environ: False
    denied: list = field(default_factory=list)
    signatures: list = field(default_factory=list)

    def place(self, scheme, name):
        def files():
            listed = self.client.list_objects_v2(Bucket=BUCKET, Prefix=f"{name}/")
            keys = (entry["Key"] for entry in listed.get("Contents", []))
            return {
                key.removeprefix(f"{name}/"): self._content(key) for key in keys if key[-1] != "/"
            }

        return Place(f"{scheme}://{BUCKET}/{name}", files)

    def _content(self, key):
        return self.client.get_object(Bucket=BUCKET, Key=key)["Body"].read()


@contextmanager
def s3_server():
    """Runs moto on loopback, and sets the environment so that nothing contacts the real AWS."""
    import boto3
    from moto.server import create_backend_app
    from werkzeug.serving import make_server
    from werkzeug.wrappers import Request, Response

    s3, moto, sts = S3(), create_backend_app("s3"), create_backend_app("sts")

    def application(environ, start):
        s3.signatures.append(environ.get("HTTP_AUTHORIZATION", ""))
        if "/sts/" in environ.get("HTTP_AUTHORIZATION", ""):
            return sts(environ, start)
        if not s3.denies(environ):
            return moto(environ, start)
        s3.denied.append(Request(environ).get_data()[:1])
        refusal = "<Error><Code>AccessDenied</Code><Message>Access Denied</Message></Error>"
        return Response(refusal, 403, content_type="application/xml")(environ, start)

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = make_server("127.0.0.1", 0, application, threaded=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    s3.endpoint = f"http://127.0.0.1:{server.server_port}"
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        for name, value in {
            **KEYS,
            "AWS_ENDPOINT_URL": s3.endpoint,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        }.items():
            patch.setenv(name, value)
        s3.client = boto3.Session().client("s3", endpoint_url=s3.endpoint)
        s3.client.create_bucket(Bucket=BUCKET)
        try:
            yield s3
        finally:
            server.shutdown()


@contextmanager
def hadoop_environment(conf_dir, **variables):
    """Sets the environment for a fresh standalone JVM, and stops that JVM after the block."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jvm, "STANDALONE_JVMS", {})
        for name, value in {"HADOOP_CONF_DIR": conf_dir, "LC_ALL": "C.UTF-8", **variables}.items():
            patch.setenv(name, str(value))
        try:
            yield
        finally:
            for process, started in jvm.STANDALONE_JVMS.values():
                started.gateway.close()
                process.stdin.close()  # The JVM exits, as it does when this process ends.
                process.wait(30)


def write_core_site(folder, settings):
    root = ElementTree.Element("configuration")
    for name, value in settings.items():
        entry = ElementTree.SubElement(root, "property")
        ElementTree.SubElement(entry, "name").text = name
        ElementTree.SubElement(entry, "value").text = value
    ElementTree.ElementTree(root).write(folder / "core-site.xml")
    return folder


@contextmanager
def dead_address(kind):
    """Yields a loopback address that refuses connections, or accepts them and stays "silent"."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        if kind == "silent":
            held.listen(64)
        yield f"127.0.0.1:{held.getsockname()[1]}"
