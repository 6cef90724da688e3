"""Runs MLflow's tracking server and its model server on loopback, as a user would start them.

with tracking_server(folder):
    estimator.fit(..., callbacks=[callback := MLflowCallback()])
    with model_server(callback.predictor_uri, folder) as endpoint:
        endpoint.predict(pandas_frame, output="probability")
"""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import requests

START_SECONDS = 180


@dataclass(frozen=True)
class Endpoint:
    url: str

    def post(self, **request):
        return requests.post(f"{self.url}/invocations", timeout=120, **request)

    def predict(self, frame, **params):
        """Sends a pandas frame's rows as JSON, and returns the predictions as an array."""
        rows = json.loads(frame.to_json(orient="records", date_format="iso", double_precision=15))
        response = self.post(json={"dataframe_records": rows, "params": params})
        assert response.ok, response.text
        return np.array(response.json()["predictions"])


@contextmanager
def tracking_server(folder):
    """Starts a tracking server that keeps its files in `folder`, and makes it MLflow's current."""
    import mlflow

    arguments = ["server", "--backend-store-uri", f"sqlite:///{folder}/runs.db"]
    arguments += ["--artifacts-destination", f"{folder}/artifacts"]
    with _running(arguments, Path(folder), "health", sys.executable) as url:
        previous = mlflow.get_tracking_uri() if mlflow.is_tracking_uri_set() else None
        mlflow.set_tracking_uri(url)
        mlflow.set_experiment("tests")
        try:
            yield url
        finally:
            mlflow.set_tracking_uri(previous)


@contextmanager
def model_server(model_uri, folder, python=sys.executable):
    """Serves a logged model in the environment of `python`, and provides its Endpoint."""
    arguments = ["models", "serve", "--model-uri", str(model_uri), "--env-manager", "local"]
    with _running(arguments, Path(folder), "ping", python) as url:
        yield Endpoint(url)


@contextmanager
def _running(arguments, folder, health_path, python):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    url, log = f"http://127.0.0.1:{port}", folder / f"{arguments[0]}-{port}.log"
    env = os.environ | {
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "DO_NOT_TRACK": "true",
        "MLFLOW_MODEL_CATALOG_URI": "",
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
        "PATH": f"{Path(python).parent}{os.pathsep}{os.environ['PATH']}",  # for uvicorn
    }
    if python != sys.executable:
        env.pop("PYTHONPATH", None)
    command = [python, "-m", "mlflow", *arguments]
    command += ["--host", "127.0.0.1", "--port", str(port), "--workers", "1"]
    with log.open("w") as output:
        server = subprocess.Popen(
            command, cwd=folder, env=env, stdout=output, stderr=output, start_new_session=True
        )
    try:
        deadline = time.monotonic() + START_SECONDS
        while not _answers(f"{url}/{health_path}"):
            assert server.poll() is None and time.monotonic() < deadline, log.read_text()[-5000:]
            time.sleep(0.2)
        yield url
    finally:
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()


def _answers(url):
    try:
        return requests.get(url, timeout=5).ok
    except requests.RequestException:
        return False
