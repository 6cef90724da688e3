"""Hadoop's own daemons, each in a JVM of its own, on free ports of loopback."""

import json
import os
import shutil
import socket
import subprocess
import time
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Callable
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from xml.etree import ElementTree

import psutil

from tests.yarn.fetch import CLASSES, JARS, fetched

NODE_MEGABYTES = 10240
NODE_CORES = 4
_START_SECONDS = 180
_JAVA_HOME = os.environ.get("JAVA_HOME") or str(Path(shutil.which("java")).resolve().parents[1])
_JAVA_OPTIONS = [
    *("-Xmx512m", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1", "-Xverify:none"),
    "--add-opens=java.base/java.lang=ALL-UNNAMED",  # for Guice
    "-Djava.net.preferIPv4Stack=true",
]
_LOG4J = """\
log4j.rootLogger=INFO,out
log4j.appender.out=org.apache.log4j.ConsoleAppender
log4j.appender.out.layout=org.apache.log4j.PatternLayout
log4j.appender.out.layout.ConversionPattern=%d %p %c{1}: %m%n
"""
_MAIN = {
    "namenode": "org.apache.hadoop.hdfs.server.namenode.NameNode",
    "datanode": "org.apache.hadoop.hdfs.server.datanode.DataNode",
    "resourcemanager": "org.apache.hadoop.yarn.server.resourcemanager.ResourceManager",
    "nodemanager": "org.apache.hadoop.yarn.server.nodemanager.NodeManager",
}
_HTTP = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@dataclass(frozen=True)
class Hdfs:
    conf_dir: Path
    url: str  # hdfs://host:port
    web: str
    settings: dict

    def listing(self, path):
        """Returns WebHDFS's status of each entry by name, or nothing if the folder is absent."""
        try:
            found = _get(self._at(path, "LISTSTATUS"))
        except urllib.error.HTTPError as error:
            assert error.code == 404
            return {}
        return {entry["pathSuffix"]: entry for entry in found["FileStatuses"]["FileStatus"]}

    def read(self, path):
        with _HTTP.open(self._at(path, "OPEN"), timeout=30) as response:
            return response.read()

    def write(self, path, content):
        place = _put(self._at(path, "CREATE&overwrite=true&noredirect=true"))
        _put(json.loads(place)["Location"], content)

    def make_folder(self, path, owner):
        _put(self._at(path, "MKDIRS"))
        _put(self._at(path, f"SETOWNER&owner={owner}"))

    def _at(self, path, operation):
        return f"{self.web}/webhdfs/v1{urllib.parse.quote(path)}?op={operation}&user.name={user()}"


@dataclass(frozen=True)
class Yarn:
    conf_dir: Path
    web: str
    settings: dict
    folder: Path
    hdfs: Hdfs
    outage: Callable  # kills the ResourceManager for a `with` block, and starts it again

    def applications(self):
        """Returns the ResourceManager's report of each application, oldest first."""
        found = _get(f"{self.web}/ws/v1/cluster/apps")["apps"] or {}
        return sorted(found.get("app", []), key=lambda application: application["id"])

    def output(self, application, stream="stdout"):
        """Returns what the application's containers printed."""
        logs = sorted(self.folder.glob(f"nodemanager-*/logs/{application['id']}/*/{stream}"))
        return "".join(log.read_text(errors="replace") for log in logs)

    def container_processes(self):
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get("LOCAL_DIRS", "").startswith(str(self.folder)):
                    found.append(process)
        return found


@contextmanager
def hdfs(folder):
    """A NameNode and a DataNode."""
    rpc, web = free_addresses(2)
    settings = {
        "fs.defaultFS": f"hdfs://{rpc}",
        "hadoop.tmp.dir": folder / "data",
        "dfs.replication": 1,
        "dfs.namenode.http-address": web,
        "dfs.datanode.hostname": "127.0.0.1",
        "dfs.datanode.address": "127.0.0.1:0",
        "dfs.datanode.ipc.address": "127.0.0.1:0",
        "dfs.datanode.http.address": "127.0.0.1:0",
    }
    conf = write_conf(folder / "conf", settings)
    with _daemon("namenode", conf, folder / "format.log", "-format") as formatting:
        assert formatting.wait(_START_SECONDS) == 0, (folder / "format.log").read_text()
    with ExitStack() as stack:
        daemons = [
            stack.enter_context(_daemon(name, conf, folder / f"{name}.log"))
            for name in ("namenode", "datanode")
        ]
        state = f"http://{web}/jmx?qry=Hadoop:service=NameNode,name=FSNamesystemState"
        _wait(lambda: _get(state)["beans"][0]["CapacityRemaining"] > 0, daemons, folder)
        yield Hdfs(conf, f"hdfs://{rpc}", f"http://{web}", settings)


@contextmanager
def yarn(folder, storage):
    """A ResourceManager and two NodeManagers, which kill a container that outgrows its memory."""
    services = ("", "scheduler.", "resource-tracker.", "admin.", "webapp.")
    addresses = dict(zip(services, free_addresses(len(services)), strict=True))
    settings = {
        **storage.settings,
        **{f"yarn.resourcemanager.{name}address": at for name, at in addresses.items()},
        "yarn.resourcemanager.nodemanagers.heartbeat-interval-ms": 200,
        "yarn.resourcemanager.connect.retry-interval.ms": 500,
        "yarn.resourcemanager.recovery.enabled": "true",
        "yarn.resourcemanager.fs.state-store.uri": (folder / "state").as_uri(),
        "yarn.scheduler.minimum-allocation-mb": 128,
        "yarn.scheduler.maximum-allocation-mb": NODE_MEGABYTES,
        "yarn.scheduler.maximum-allocation-vcores": NODE_CORES,
        "yarn.scheduler.capacity.root.queues": "default,full",
        "yarn.scheduler.capacity.root.default.capacity": 100,
        # It accepts applications, and never has room for one.
        "yarn.scheduler.capacity.root.full.capacity": 0,
        "yarn.scheduler.capacity.root.full.maximum-capacity": 0,
        "yarn.scheduler.capacity.root.full.maximum-applications": 10,
        "yarn.scheduler.capacity.maximum-am-resource-percent": 1.0,
        "yarn.scheduler.capacity.per-node-heartbeat.multiple-assignments-enabled": "false",
        "yarn.nodemanager.hostname": "127.0.0.1",
        "yarn.nodemanager.resource.memory-mb": NODE_MEGABYTES,
        "yarn.nodemanager.resource.cpu-vcores": NODE_CORES,
        "yarn.nodemanager.pmem-check-enabled": "true",
        "yarn.nodemanager.vmem-check-enabled": "false",
        "yarn.nodemanager.disk-health-checker.enable": "false",
        # Checked once at the start all the same. A large disk has room enough past the usual 90%.
        "yarn.nodemanager.disk-health-checker.max-disk-utilization-per-disk-percentage": 100,
    }
    conf = write_conf(folder / "conf", settings)
    with ExitStack() as stack:
        log = folder / "resourcemanager.log"
        daemons = [stack.enter_context(_daemon("resourcemanager", conf, log))]
        for node in (folder / "nodemanager-1", folder / "nodemanager-2"):
            localizer, web = free_addresses(2)
            own = {
                "fs.AbstractFileSystem.file.impl": "org.apache.hadoop.fs.local.QuickLocalFs",
                "yarn.nodemanager.localizer.address": localizer,
                "yarn.nodemanager.webapp.address": web,
                "yarn.nodemanager.local-dirs": node / "local",
                "yarn.nodemanager.log-dirs": node / "logs",
            }
            own_conf = write_conf(node / "conf", {**settings, **own})
            daemons.append(
                stack.enter_context(_daemon("nodemanager", own_conf, node.with_suffix(".log")))
            )
        web = f"http://{addresses['webapp.']}"
        metrics = f"{web}/ws/v1/cluster/metrics"

        def is_ready():
            return _get(metrics)["clusterMetrics"]["activeNodes"] == 2

        @contextmanager
        def outage():
            daemons[0].kill()
            daemons[0].wait()
            try:
                yield
            finally:
                again = _daemon("resourcemanager", conf, folder / "restarted.log")
                daemons[0] = stack.enter_context(again)
                _wait(is_ready, daemons, folder)

        _wait(is_ready, daemons, folder)
        yield Yarn(conf, web, settings, folder, storage, outage)


# These lie below the ports that Linux hands out for port 0. One of those could go to another daemon
# between the time when we choose it and the time when its own daemon listens on it.
_UNUSED_PORTS = iter(range(21000, 32768))


def free_addresses(count):
    return [f"127.0.0.1:{port}" for port in islice(filter(_is_free, _UNUSED_PORTS), count)]


def _is_free(port):
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except OSError:
        return False
    return True


def write_conf(folder, settings):
    folder.mkdir(parents=True)
    files = {
        "capacity-scheduler.xml": "yarn.scheduler.capacity.",
        "yarn-site.xml": "yarn.",
        "hdfs-site.xml": "dfs.",
        "core-site.xml": "",
    }
    left = dict(settings)
    for file, prefix in files.items():
        root = ElementTree.Element("configuration")
        for name in [name for name in left if name.startswith(prefix)]:
            entry = ElementTree.SubElement(root, "property")
            ElementTree.SubElement(entry, "name").text = name
            ElementTree.SubElement(entry, "value").text = str(left.pop(name))
        ElementTree.ElementTree(root).write(folder / file)
    return folder


@contextmanager
def _daemon(name, conf, log, *arguments):
    logging = log.with_suffix(".properties")
    logging.write_text(_LOG4J)
    command = [
        *(f"{_JAVA_HOME}/bin/java", *_JAVA_OPTIONS, f"-Dlog4j.configuration={logging.as_uri()}"),
        *("-cp", f"{conf}:{fetched(CLASSES)}:{fetched(JARS)}/*", _MAIN[name], *arguments),
    ]
    # Containers inherit from this, and must find no Python environment through it.
    env = {"JAVA_HOME": _JAVA_HOME, "PATH": "/usr/bin:/bin", "LANG": "C.UTF-8"}
    with log.open("wb") as output:
        process = psutil.Popen(
            command, env=env, stdin=subprocess.DEVNULL, stdout=output, stderr=output, cwd=log.parent
        )
    try:
        yield process
    finally:
        if process.poll() is None:
            for each in (*process.children(recursive=True), process):
                with suppress(psutil.Error):
                    each.kill()
        process.wait()


def _wait(is_ready, daemons, folder):
    deadline = time.monotonic() + _START_SECONDS
    while time.monotonic() < deadline and all(daemon.poll() is None for daemon in daemons):
        with suppress(OSError, LookupError, ValueError):
            if is_ready():
                return
        time.sleep(0.5)
    logs = (f"{log}:\n{log.read_text()[-3000:]}" for log in folder.glob("*.log"))
    raise RuntimeError("Hadoop did not start.\n" + "\n".join(logs))


def _get(url):
    with _HTTP.open(url, timeout=30) as response:
        return json.load(response)


def _put(url, content=None):
    with _HTTP.open(urllib.request.Request(url, content, method="PUT"), timeout=30) as response:
        return response.read()


def user():
    return psutil.Process().username()
