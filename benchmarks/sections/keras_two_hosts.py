"""Epoch throughput of Keras's default backend beside backend="tf2", with a worker on each host.

The hosts are network namespaces on this machine, which needs root. Both backends run the
estimator's own runner on the same rows, in processes without Ray or Spark, so only the collectives
differ. They take turns by epoch in the same two processes.
"""

import json
import math
import secrets
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.checks import WorkError, check_losses, check_rows
from benchmarks.figures import Figures, Measure
from benchmarks.options import Options
from benchmarks.targets import throughput
from benchmarks.workloads import HIDDEN, TABULAR, WORKERS
from learn.data.batches import TableFeed
from learn.distributed.channel import LocalChannel
from learn.distributed.handshake import listen
from learn.distributed.worker_info import WorkerInfo
from learn.machine import keep_freed_memory
from learn.serialization import Serialized
from learn.state.snapshot import Snapshot
from orca.data._convert.local import arrays_table
from orca.data._convert.selection import ColumnArguments
from tests.hosts.network import ROOT, two_hosts

DEFAULT, TF2 = "the default backend", 'backend="tf2"'
# Each model's hidden layers, batch size and share of the rows. The exchange of the first costs
# mostly latency. The second has many weights and small batches, so its exchange costs bandwidth.
_MODELS = {
    "17 thousand weights": (HIDDEN, TABULAR.batch_size, 1.0),
    "1.1 million weights": ((1024, 1024), 128, 0.025),
}
_FEWEST_ROWS = 2048
_WORKER_SECONDS = 900


def run(options: Options, folder: Path) -> Figures:
    size, figures = options.size(200_000, rounds=7), Figures()
    with two_hosts() as hosts:
        workers = [
            host.start(
                *(sys.executable, "-m", __name__, host.ip),
                env={"PYTHONPATH": str(ROOT), "TF_CPP_MIN_LOG_LEVEL": "3"},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
            )
            for host in hosts
        ]
        urls, secret = [json.loads(w.stdout.readline()) for w in workers], secrets.token_hex(32)
        for rank, worker in enumerate(workers):
            job = [rank, urls, secret, size.rows, size.rounds]
            print(json.dumps(job), file=worker.stdin, flush=True)
        outputs = [worker.communicate(timeout=_WORKER_SECONDS)[0] for worker in workers]
        if any(worker.returncode for worker in workers):
            raise WorkError("A worker failed. Its traceback is above.")
    for model, results in json.loads(outputs[0]).items():
        loss = Measure(f"Last epoch's loss, Keras on two hosts, {model}")
        for backend, (speeds, last_loss) in results.items():
            figures.add(throughput(f"Keras on two hosts, {model}", TF2), backend, *speeds)
            figures.add(loss, backend, last_loss)
        check_losses(figures.samples(loss), untrained=math.log(2))  # a coin's loss
    return figures


def _make_model(config: dict[str, Any]) -> Any:
    import keras

    hidden = [keras.layers.Dense(size, "relu") for size in config["hidden"]]
    model = keras.Sequential(
        [keras.Input((len(TABULAR.features),)), *hidden, keras.layers.Dense(1)]
    )
    model.compile("adam", keras.losses.BinaryCrossentropy(from_logits=True))
    return model


def _feed(rows: int, batch_size: int) -> TableFeed:
    *features, labels = TABULAR.make_rows(TABULAR, np.random.default_rng(1), rows)
    table, selection = arrays_table(
        (np.stack(features, 1), labels), ColumnArguments(), labelled=True
    )
    return TableFeed(
        refs=(table,),
        block_rows=(rows,),
        row_bytes=table.nbytes // rows,
        selection=Serialized.of(selection),
        batch_size=batch_size,
        shuffle=True,
    )


def _work(ip: str) -> None:
    """Runs on a host. It prints its URLs, reads its job, and prints its results, all as JSON."""
    from learn.tf2 import strategy
    from learn.tf2.options import Options
    from learn.tf2.runner import TFRunner
    from learn.tf2.spec import KerasSpec

    # TensorFlow's cluster must start before the process's first op, so it comes first.
    classes = {TF2: strategy.MultiWorkerStrategy, DEFAULT: strategy.DistributedStrategy}
    listeners = {backend: listen(ip) for backend in classes}
    print(json.dumps({backend: url for backend, (_, url) in listeners.items()}), flush=True)
    rank, urls, secret, rows, rounds = json.loads(input())
    keep_freed_memory()
    worker_info = WorkerInfo(
        rank=rank, size=WORKERS, threads=1, secret=bytes.fromhex(secret), timeout=120
    )
    joined = {
        backend: classes[backend](
            replace(worker_info, urls=tuple(own[backend] for own in urls), listener=listener)
        )
        for backend, (listener, _) in listeners.items()
    }
    results: dict[str, Any] = {}
    for model, (hidden, batch_size, share) in _MODELS.items():
        feed = _feed(count := max(_FEWEST_ROWS, round(rows * share)), batch_size)
        spec = KerasSpec(model_creator=_make_model, config={"hidden": hidden}).serialize().open()
        runners = {b: TFRunner(spec, joined[b], LocalChannel(), Snapshot(seed=0)) for b in joined}
        epochs: dict[str, list[Any]] = {backend: [] for backend in runners}
        for number in range(rounds + 1):  # The first round traces the step, and is left out.
            for backend in sorted(runners, reverse=bool(number % 2)):
                epochs[backend] += runners[backend].fit(feed, None, Options())
                check_rows(backend, epochs[backend][-1]["num_samples"], count)
        results[model] = {
            backend: ([logs["rows_per_second"] for logs in own[1:]], float(own[-1]["loss"]))
            for backend, own in epochs.items()
        }
    print(json.dumps(results), flush=True)


if __name__ == "__main__":
    _work(sys.argv[1])
