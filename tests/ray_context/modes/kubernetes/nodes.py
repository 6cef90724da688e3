"""Fake Kubernetes nodes, which handle the pods that the fake API server receives."""

import os
import shutil
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

from ray_context.environment import versions
from tests.waiting import eventually

IP = "127.0.0.1"
# The JVM is process 1, with a host name and a /dev/shm of its own.
CONTAINER = """
hostname "$1" && mount -t tmpfs -o "size=$2" tmpfs /dev/shm && mount --bind hosts /etc/hosts &&
shift 2 && exec "$@"
"""


class Scripted:
    """Gives each pod the next of these statuses, and from then on the last. Nothing runs."""

    def __init__(self, *statuses):
        self._statuses = list(statuses)

    def start(self, pod, server):
        status = self._statuses.pop(0) if len(self._statuses) > 1 else self._statuses[0]
        server.set_status(pod, **status)

    def stop(self, pod):
        pass

    def close(self):
        pass


class Local:
    """Runs each pod's container on this machine, as the entry point of Spark's image would."""

    def __init__(self, logs):
        self._logs = logs
        self._processes = {}
        self._threads = []
        self._stopped = set()
        self._spark = versions.checked_spark_environment()["SPARK_HOME"]

    def start(self, pod, server):
        self._threads.append(threading.Thread(target=self._run, args=(pod, server), daemon=True))
        self._threads[-1].start()

    def stop(self, pod):
        self._end(pod["metadata"]["name"])

    def close(self):
        for name in list(self._processes):
            self._end(name)
        for thread in self._threads:
            thread.join(30)

    def output(self):
        return "\n".join(
            f"{log.name}:\n{log.read_text()[-6000:]}" for log in self._logs.glob("*.log")
        )

    def _end(self, name):
        self._stopped.add(name)
        if name in self._processes:
            self._processes[name].kill()

    def _run(self, pod, server):
        name = pod["metadata"]["name"]
        folder = Path(tempfile.mkdtemp(prefix="p", dir="/tmp"))  # short enough for Ray's sockets
        try:
            command, env = self._prepare(pod, server, folder)
            with (self._logs / f"{name}.log").open("wb") as log:
                process = subprocess.Popen(command, env=env, cwd=folder, stdout=log, stderr=log)
            self._processes[name] = process
            if name in self._stopped:
                process.kill()
            ready = [{"type": "Ready", "status": "True"}]
            server.set_status(pod, phase="Running", podIP=IP, conditions=ready)
            if process.wait() >= 0:
                server.set_status(pod, **ended(process.returncode))
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def _prepare(self, pod, server, folder):
        spec, name = pod["spec"], pod["metadata"]["name"]
        (container,) = spec["containers"]
        volumes = {volume["name"]: volume for volume in spec["volumes"]}
        shared_memory, moved = "64m", {}
        for mount in container["volumeMounts"]:
            volume = volumes[mount["name"]]
            if mount["mountPath"] == "/dev/shm":
                assert volume["emptyDir"]["medium"] == "Memory"
                shared_memory = volume["emptyDir"]["sizeLimit"].removesuffix("i")
                continue
            moved[mount["mountPath"]] = mount_folder = folder / mount["name"]
            mount_folder.mkdir()
            if "configMap" in volume:
                for file, text in _config_map(server, volume["configMap"]["name"]).items():
                    (mount_folder / file).write_text(text)

        def local(text):
            return next((text.replace(k, str(v)) for k, v in moved.items() if k in text), text)

        fields = {"status.podIP": IP, "metadata.name": name}
        env = {
            **{k: v for k, v in os.environ.items() if k in _FROM_THE_IMAGE},
            "PATH": os.pathsep.join([os.path.dirname(sys.executable), os.defpath, "/usr/sbin"]),
            "SPARK_HOME": self._spark,
            "HOME": "/proc/no-home",  # not even root can make it
            "TMPDIR": str(folder),
        }
        for variable in container["env"]:
            source = variable.get("valueFrom", {}).get("fieldRef", {}).get("fieldPath")
            env[variable["name"]] = fields[source] if source else local(variable.get("value", ""))
        host = spec.get("hostname", name)
        role, *arguments = map(local, container["args"])
        command = self._driver(env, arguments) if role == "driver" else self._executor(env)
        services = [f"{n}.{pod['metadata']['namespace']}.svc" for n in _services(server, role)]
        (folder / "hosts").write_text(f"{IP} localhost {host} {' '.join(services)}\n")
        unshare = ["unshare", "--uts", "--pid", "--fork", "--kill-child", "--mount-proc"]
        return [*unshare, "sh", "-c", CONTAINER, "-", host, shared_memory, *command], env

    def _driver(self, env, arguments):
        bind = f"spark.driver.bindAddress={env['SPARK_DRIVER_BIND_ADDRESS']}"
        submit = [f"{self._spark}/bin/spark-submit", "--conf", bind, "--deploy-mode", "client"]
        return submit + arguments

    def _executor(self, env):
        flags = {
            "driver-url": "DRIVER_URL",
            "executor-id": "EXECUTOR_ID",
            "cores": "EXECUTOR_CORES",
            "app-id": "APPLICATION_ID",
            "hostname": "EXECUTOR_POD_IP",
            "resourceProfileId": "RESOURCE_PROFILE_ID",
            "podName": "EXECUTOR_POD_NAME",
        }
        return [
            versions.find_java(),
            *(value for name, value in env.items() if name.startswith("SPARK_JAVA_OPT_")),
            *(f"-Xmx{env['SPARK_EXECUTOR_MEMORY']}", "-cp", f"{self._spark}/jars/*"),
            "org.apache.spark.scheduler.cluster.k8s.KubernetesExecutorBackend",
            *(word for flag, name in flags.items() for word in (f"--{flag}", env[f"SPARK_{name}"])),
        ]


_FROM_THE_IMAGE = ("JAVA_HOME", "JAVA_TOOL_OPTIONS", "RAY_USAGE_STATS_ENABLED", "KUBECONFIG")


def ended(code):
    state = {"terminated": {"exitCode": code, "reason": "Error" if code else "Completed"}}
    container = {"name": "spark-kubernetes-executor", "state": state}
    return {"phase": "Failed" if code else "Succeeded", "containerStatuses": [container]}


def _config_map(server, name):
    """Waits for the config map, which Spark creates after the pod, and returns its files."""
    assert eventually(lambda: ("configmaps", name) in server.objects, 60)
    return server.objects["configmaps", name].get("data", {})


def _services(server, role):
    def names():
        return [name for kind, name in list(server.objects) if kind == "services"]

    if role == "driver":
        assert eventually(names, 60)
    return names()
