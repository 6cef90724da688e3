from functools import partial

import torch
from torch import nn

from orca.data import TabularPreprocessor
from orca.learn.metrics import AUC, MAE, Accuracy
from orca.learn.pytorch import Estimator
from orca.learn.pytorch.callbacks import Callback
from tests.conformance import reference
from tests.conformance.kits import Kit

LOSSES = {
    "mse": nn.MSELoss,
    "sse": nn.MSELoss(reduction="sum"),
    "bce": nn.BCEWithLogitsLoss(),
    "ce": lambda config: nn.CrossEntropyLoss(),
    "ce weighted": nn.CrossEntropyLoss(torch.tensor(reference.CLASS_WEIGHTS, dtype=torch.float32)),
    "ce ignoring": nn.CrossEntropyLoss(ignore_index=reference.IGNORED),
}
METRICS = {"accuracy": Accuracy(), "auc": AUC(), "mae": MAE()}


class Difference(nn.Module):
    def forward(self, a, b):
        return a - b


class Summary(nn.Module):
    def forward(self, x):
        return {"total": x.sum(1), "square": x.reshape(-1, 2, 2)}


class RowSum(nn.Module):
    def forward(self, x):
        assert x.shape[1:] == (2, 2, 3)
        return x.sum((1, 2, 3))


class Tokens(nn.Module):
    def forward(self, x):
        return 2 * x[..., None]


class TotalAndTokens(nn.Module):
    def forward(self, x):
        return x.sum(1), {"ends": x[:, [0, -1]], "tokens": 2 * x}


class Tabular(nn.Module):
    def __init__(self, config):
        super().__init__()
        outputs = reference.outputs_for(config["num_classes"])
        self.linear = nn.Linear(config["num_features"], outputs)
        self.embedding = nn.Embedding(config["vocab_sizes"]["user"], outputs)
        for parameter in self.parameters():
            nn.init.zeros_(parameter)

    def forward(self, features, user):
        assert (features.dtype, user.dtype, user.ndim) == (torch.float32, torch.int64, 1)
        return self.linear(features) + self.embedding(user)


FUNCTIONS = {
    "identity": nn.Identity,
    "difference": Difference,
    "summary": Summary,
    "row sum": RowSum,
    "tokens": Tokens,
    "total and tokens": TotalAndTokens,
}


class Failing(Callback):
    def __init__(self, rank, step, action):
        self.when, self.action = (rank, step), action

    def after_train_iter(self, runner):
        if (runner.rank, runner.batch_idx) == self.when:
            self.action()


def rmse(output, y):
    return (output - y).square().mean().sqrt()


def halving(optimizer, config):
    return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)


class TorchKit(Kit):
    suffix = ".pt"

    def __init__(self, backend="ray"):
        self.backend = backend

    def estimator(self, workers, **arguments):
        arguments = {"seed": 0, "backend": self.backend, **arguments}
        return Estimator.from_torch(workers_per_node=workers, **arguments)

    def linear(self, weights, loss, *, workers=2, metrics=(), adam=False, rate=0.1, **arguments):
        model = nn.Linear(*weights.shape)
        model.load_state_dict({"weight": torch.tensor(weights.T), "bias": 0 * model.bias})
        optimizer = torch.optim.Adam if adam else torch.optim.SGD
        return self.estimator(
            workers,
            model=model,
            optimizer=lambda model, config: optimizer(model.parameters(), rate),
            scheduler_creator=halving if adam else None,
            loss=LOSSES[loss],
            metrics={name: METRICS[name] for name in metrics},
            **arguments,
        )

    def deep(self, inputs, *, workers=2, batch_norm=False, **arguments):
        def model(config):
            middle = nn.BatchNorm1d(8) if batch_norm else nn.Identity()
            return nn.Sequential(nn.Linear(inputs, 8), middle, nn.Tanh(), nn.Linear(8, 1))

        return self.estimator(
            workers, model=model, optimizer=torch.optim.Adam, loss=nn.MSELoss, **arguments
        )

    def normalised(self, weights, rate, epsilon, *, workers=2):
        model = nn.Sequential(nn.Linear(*weights.shape, bias=False), nn.BatchNorm1d(1, epsilon))
        model[0].load_state_dict({"weight": torch.tensor(weights.T)})
        parts = {"model": model, "optimizer": torch.optim.SGD, "loss": rmse, "metrics": [rmse]}
        return self.estimator(workers, config={"lr": rate}, **parts)

    def tabular(self, loss, *, workers=2, **arguments):
        parts = {"model": Tabular, "optimizer": partial(torch.optim.SGD, lr=0.1)}
        parts |= {"loss": LOSSES[loss], "preprocessor": TabularPreprocessor(ids=["user"])}
        return self.estimator(workers, **parts | arguments)

    def function(self, name, *, workers=2):
        return self.estimator(workers, model=FUNCTIONS[name])

    def weights(self, estimator):
        return [p.detach().numpy().T for p in estimator.get_model().parameters()]

    def fit(self, estimator, data, loss=None, **arguments):
        names = {"loss": "loss", "batch_count": "steps", "val_loss": "val_loss"}
        names["restarts"] = "restarts"
        return [
            {name: stats[key] for key, name in names.items() if key in stats}
            for stats in estimator.fit(data, **arguments)
        ]

    def evaluate(self, estimator, data, **arguments):
        results = estimator.evaluate(data, **arguments).by_name()
        del results["num_samples"]
        return {name: float(value) for name, value in results.items()}

    def failing(self, rank, step, action):
        return Failing(rank, step, action)

    def losses(self):
        return list(LOSSES)
