"""Trains a binary classifier on a Parquet table, and publishes it if it is good enough.

The exit status tells a scheduler what happened:
    0  The model was published. OUTPUT has model.pt and predictions/.
    1  An unexpected error occurred, and its traceback was printed.
    2  The arguments are wrong.
    3  A table, a column or OUTPUT cannot be used.
    4  The model's AUC is below --min-auc, so nothing was published.
   75  The cluster was not available, or was lost. Run the job again with --resume.
  143  The job was stopped by SIGTERM (130 for Ctrl-C). Run it again with --resume.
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
from orca.data import TabularPreprocessor
from orca.errors import ContextError, InputError, WorkerLostError
from orca.learn.metrics import AUC
from orca.learn.pytorch import Estimator

BAD_INPUT = 3
LOW_QUALITY = 4
TRY_AGAIN = 75  # This is the usual status for a temporary failure, EX_TEMPFAIL in sysexits.h.


def address(text: str) -> str:
    """Makes a plain path a file:// address, since Spark might otherwise look for it on HDFS."""
    return text.rstrip("/") if "://" in text else f"file://{Path(text).resolve()}"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("train", type=address, help="a Parquet table with a label of 0 or 1")
    parser.add_argument("test", type=address, help="a table with the same columns, to test on")
    parser.add_argument(
        "output", type=address, metavar="OUTPUT", help="a local folder, or an address"
    )
    parser.add_argument("--label", required=True, help="the column to predict from all the others")
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--min-auc", type=float, default=0.9, help="the lowest test AUC to publish")
    parser.add_argument("--resume", action="store_true", help="continue an earlier run of this job")
    parser.add_argument("--max-failures", type=int, default=3, help="how often to restart workers")
    # yarn-cluster is left out, because YARN would replace the exit status with its own 0 or 1.
    modes = ["local", "standalone", "yarn-client", "spark-submit"]
    parser.add_argument("--cluster-mode", choices=modes, default="local")
    parser.add_argument(
        "--master", help="the address of a standalone cluster, as spark://HOST:PORT"
    )
    parser.add_argument("--num-nodes", type=int, default=1)
    parser.add_argument("--cores", type=int, default=2, help="the cores and workers of each node")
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
    return nn.Sequential(nn.Linear(config["num_features"], 32), nn.ReLU(), nn.Linear(32, 1))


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
    with Estimator.from_torch(
        model=make_model,
        optimizer=partial(torch.optim.Adam, lr=3e-3),
        loss=nn.BCEWithLogitsLoss(),
        metrics=[AUC()],
        preprocessor=TabularPreprocessor(),
        workers_per_node=arguments.cores,
        max_failures=arguments.max_failures,
        model_dir=f"{arguments.output}/training",
        seed=0,
    ) as estimator:
        estimator.fit(
            train,
            epochs=arguments.epochs,
            batch_size=arguments.batch_size,
            feature_cols=features,
            label_cols=[arguments.label],
            resume=arguments.resume,
        )
        auc = float(estimator.evaluate(test, batch_size=arguments.batch_size)["auc"])
    print(f"test AUC: {auc:.6f}")
    if not auc >= arguments.min_auc:  # Written this way, the check also refuses NaN.
        return failed(
            LOW_QUALITY, f"The AUC is below {arguments.min_auc}, so nothing was published."
        )

    predictions = estimator.predict(test, batch_size=arguments.batch_size, output="probability")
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
    except KeyboardInterrupt as stop:  # For SIGTERM, orca raises one that is also a SystemExit.
        number = signal.SIGTERM if isinstance(stop, SystemExit) else signal.SIGINT
        return failed(128 + number, f"Stopped by {number.name}. Pass --resume to continue.")


if __name__ == "__main__":
    sys.exit(main())
