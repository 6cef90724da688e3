"""Trains a binary classifier on Parquet, and publishes it if it is good enough.

exit status:
    0  OUTPUT has model.pt and predictions/
    1  a fault that is none of these, with its traceback
    2  wrong arguments
    3  a table, a column or OUTPUT cannot be used
    4  the model is below --min-auc, and nothing is published
   75  the cluster could not be had, or was lost: run it again with --resume
  143  stopped by SIGTERM (130 by Ctrl-C): run it again with --resume
"""

import argparse
import signal
import sys
from functools import partial
from pathlib import Path

import torch
from py4j.protocol import Py4JJavaError, Py4JNetworkError
from pyspark.errors import AnalysisException
from pyspark.sql import DataFrame
from torch import nn

from orca import OrcaContext, init_orca_context
from orca.errors import ContextError, InputError, WorkerLostError
from orca.learn.metrics import AUC
from orca.learn.pytorch import Estimator

BAD_INPUT, BELOW_THE_GATE, TRY_AGAIN = 3, 4, 75  # the last is sysexits.h's EX_TEMPFAIL


def address(text: str) -> str:
    """Spark would look for a bare path on HDFS, and orca on this machine."""
    return text.rstrip("/") if "://" in text else f"file://{Path(text).resolve()}"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("train", type=address, help="Parquet: numbers, and a label of 0 or 1")
    parser.add_argument("test", type=address, help="the same columns, for the gate")
    parser.add_argument("output", type=address, metavar="OUTPUT", help="a folder on any store")
    parser.add_argument("--label", required=True, help="all other columns are features")
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--min-auc", type=float, default=0.9, help="the gate, on the test table")
    parser.add_argument("--resume", action="store_true", help="continue this job's run, if any")
    parser.add_argument("--max-failures", type=int, default=3, help="restarts within one run")
    # In yarn-cluster mode the status would be YARN's, which is 0 or 1.
    modes = ["local", "standalone", "yarn-client", "spark-submit"]
    parser.add_argument("--cluster-mode", choices=modes, default="local")
    parser.add_argument("--master", help="of a standalone cluster: spark://HOST:PORT")
    parser.add_argument("--num-nodes", type=int, default=1)
    parser.add_argument("--cores", type=int, default=2, help="of each node, and so its workers")
    arguments = parser.parse_args()
    for name in ("epochs", "batch_size", "num_nodes", "cores"):
        if getattr(arguments, name) < 1:
            parser.error(f"--{name.replace('_', '-')} must be at least 1")
    if arguments.max_failures < 0:
        parser.error("--max-failures must be at least 0")
    if not 0 <= arguments.min_auc <= 1:
        parser.error("--min-auc must be from 0 to 1")
    return arguments


def make_model(config: dict) -> nn.Module:
    width = config["width"]
    return nn.Sequential(nn.BatchNorm1d(width), nn.Linear(width, 32), nn.ReLU(), nn.Linear(32, 1))


def read(table: str) -> DataFrame:
    try:
        return OrcaContext.get_spark_session().read.parquet(table)
    except (AnalysisException, Py4JJavaError) as error:
        cause = getattr(error, "java_exception", error)
        raise InputError(f"{table} cannot be read: {str(cause).splitlines()[0]}") from None


def run(arguments: argparse.Namespace) -> int:
    init_orca_context(
        arguments.cluster_mode,
        master=arguments.master,
        num_nodes=arguments.num_nodes,
        cores=arguments.cores,
    )
    train, test = read(arguments.train), read(arguments.test)

    features = [name for name in train.columns if name != arguments.label]
    columns = {"feature_cols": [features], "batch_size": arguments.batch_size}
    labelled = {**columns, "label_cols": [arguments.label]}
    with Estimator.from_torch(
        model=make_model,
        optimizer=partial(torch.optim.Adam, lr=3e-3),
        loss=nn.BCEWithLogitsLoss(),
        metrics=[AUC()],
        config={"width": len(features)},
        workers_per_node=arguments.cores,
        max_failures=arguments.max_failures,
        model_dir=f"{arguments.output}/training",
        seed=0,
    ) as estimator:
        estimator.fit(train, epochs=arguments.epochs, resume=arguments.resume, **labelled)
        auc = float(estimator.evaluate(test, **labelled)["AUC"])
    print(f"test AUC: {auc:.6f}")
    if not auc >= arguments.min_auc:  # so that NaN fails
        return failed(BELOW_THE_GATE, f"The AUC is below {arguments.min_auc}.")

    predictions = estimator.predict(test, **columns)
    predictions.write.mode("overwrite").parquet(f"{arguments.output}/predictions")
    estimator.save(f"{arguments.output}/model.pt")
    return 0


def failed(status: int, cause: object) -> int:
    print(f"batch_job: {cause}", file=sys.stderr)
    return status


def main() -> int:
    arguments = parse_arguments()
    try:
        return run(arguments)
    except InputError as error:
        return failed(BAD_INPUT, error)
    except (ContextError, WorkerLostError, Py4JNetworkError, ConnectionError) as error:
        return failed(TRY_AGAIN, error)
    except KeyboardInterrupt as stop:  # orca raises one on SIGTERM that is also a SystemExit
        number = signal.SIGTERM if isinstance(stop, SystemExit) else signal.SIGINT
        return failed(128 + number, f"Stopped by {number.name}. Pass --resume to go on.")


if __name__ == "__main__":
    sys.exit(main())
