"""Makes the mistakes that users make, and prints each error as if it had ended the program."""

import sys

import torch
from torch import nn

from orca import OrcaContext, init_orca_context, train
from orca.automl import hp
from orca.automl.auto_estimator import AutoEstimator
from orca.data import XShards
from orca.learn.pytorch import Estimator
from orca.learn.pytorch.callbacks import Callback

COLUMNS = {"feature_cols": [["x"]], "label_cols": ["y"], "batch_size": 4}


def mistake(*args):
    return {"height": 1}["age"]


class Net(nn.Linear):
    def __init__(self, fails_above=-1):
        super().__init__(1, 1)
        self.fails_above = fails_above

    def forward(self, x):
        return mistake() if x.max() > self.fails_above else super().forward(x)


class Hook(Callback):
    def after_train_iter(self, runner):
        mistake()


class Samples(torch.utils.data.Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return mistake()


def make(model=lambda config: nn.Linear(1, 1), loss=nn.functional.mse_loss, **others):
    return Estimator.from_torch(
        model=model, optimizer=torch.optim.SGD, loss=loss, workers_per_node=2, **others
    )


def loader(config, batch_size):
    return torch.utils.data.DataLoader(Samples(), batch_size, num_workers=1)


def search():
    auto = AutoEstimator.from_torch(model_creator=mistake, optimizer="SGD", loss=nn.MSELoss())
    space = {"lr": hp.grid_search([0.1, 0.2])}
    space |= {"batch_size": 4}
    auto.fit(rows, 1, rows, "mse", search_space=space, feature_cols=[["x"]], label_cols=["y"])


CASES = {
    "forward": lambda: make(Net).fit(rows, **COLUMNS),
    "creator": lambda: make(lambda config: mistake()).fit(rows, **COLUMNS),
    "loss": lambda: make(loss=lambda output, label: mistake()).evaluate(rows, **COLUMNS),
    "metric": lambda: make(metrics=[lambda output, label: mistake()]).evaluate(rows, **COLUMNS),
    "callback": lambda: make().fit(rows, callbacks=[Hook()], **COLUMNS),
    "transform": lambda: make().fit(rows, transform=mistake, **COLUMNS),
    "data creator": lambda: make().fit(loader, batch_size=4),
    "stock layers": lambda: make(lambda: nn.Sequential(nn.Linear(3, 1))).fit(rows, **COLUMNS),
    "column": lambda: make().fit(rows, feature_cols=["z"], label_cols=["y"]),
    "get_model": lambda: make(lambda config: mistake()).get_model(),
    "predict": lambda: make(Net).predict(rows, feature_cols=[["x"]]),
    "task": lambda: make(lambda: Net(5)).predict(rows, feature_cols=[["x"]]).collect(),
    "shards": lambda: XShards.partition(rows.toPandas(), 1).transform_shard(mistake),
    "loop": lambda: train.run(mistake),
    "search": search,
}

if __name__ == "__main__":
    init_orca_context(cores=2)
    rows = OrcaContext.get_spark_session().range(0, 8, 1, 1).selectExpr("id / 1 x", "id / 2 y")
    for name, case in CASES.items():
        print(f"=== {name}", file=sys.stderr, flush=True)
        try:
            case()
        except Exception:
            sys.excepthook(*sys.exc_info())
    print("=== uncaught", file=sys.stderr, flush=True)
    make(Net).fit(rows, **COLUMNS)
