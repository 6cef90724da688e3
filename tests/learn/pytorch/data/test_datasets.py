"""The loaders, data sets and samplers of data creators are split between three workers."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset, random_split

from learn.errors import DataError
from learn.pytorch.callbacks import Callback
from tests.learn.pytorch.cases import parametrize_mostly_slow
from tests.learn.pytorch.reference import SGD, SPEC, assert_matches, mlp, plain_loop
from tests.learn.pytorch.workers import record, regression

X, Y = regression(16)


def dataset():
    return TensorDataset(torch.tensor(X), torch.tensor(Y))


def expected(rows, batch_size):
    return plain_loop(mlp, SGD, nn.MSELoss(), X[rows], Y[rows], batch_size)


class Rows(Callback):
    def after_train_iter(self, runner):
        record(runner, [Y[:, 0].tolist().index(label) for label in runner.batch[1][:, 0].tolist()])


def seen(results):
    """The rows of each global batch."""
    steps = zip(*(result.records for result in results), strict=True)
    return [sorted(row for share in step for row in share) for step in steps]


def test_a_loader_is_split_exactly_and_keeps_its_collate_function(processes):
    def creator(config, batch_size):
        assert batch_size == 1  # each worker's, rounded down
        return DataLoader(
            range(16),
            batch_size,
            collate_fn=lambda rows: (torch.tensor(X[rows]), torch.tensor(Y[rows])),
        )

    assert_matches(processes.fit(SPEC, creator, 5), expected(slice(None), 5))
    torch.manual_seed(0)
    loss = nn.MSELoss()(mlp()(torch.tensor(X)), torch.tensor(Y)).item()
    assert processes.evaluate(SPEC, creator, 5) == pytest.approx(
        {"num_samples": 16, "val_loss": loss}
    )


def test_a_loaders_own_batch_size_is_the_global_one(processes):
    for creator in (
        lambda: DataLoader(dataset(), 2),  # by chance, what each of three workers is offered
        lambda config, size: DataLoader(dataset(), 2),
        lambda config, size: DataLoader(dataset(), max(1, size // 3)),
    ):
        assert_matches(processes.fit(SPEC, creator, 6), expected(slice(None), 2))


def test_a_generator_shuffles_alike_on_every_worker_and_anew_each_epoch(processes):
    def creator():
        for rows in torch.randperm(16)[dist.get_rank() :: 3].split(6):
            yield torch.tensor(X)[rows], torch.tensor(Y)[rows]

    results = processes.fit(SPEC, creator, 3, epochs=2, callbacks=[Rows()])
    assert seen(results) == [list(range(16))] * 2
    assert results[0].records[0] != results[0].records[1]


@parametrize_mostly_slow(
    "creator",
    [
        lambda config: random_split(dataset(), [12, 4])[0],
        lambda config, size: DataLoader(random_split(dataset(), [12, 4])[0], size, shuffle=True),
    ],
)
def test_shuffled_creators_give_the_same_batches_on_any_worker_count(processes, creator):
    alone, three = (
        seen(processes.fit(SPEC, creator, 6, epochs=2, workers=workers, callbacks=[Rows()]))
        for workers in (1, 3)
    )
    assert three == alone
    assert sorted(three[0] + three[1]) == sorted(three[2] + three[3])
    assert len(set(three[0] + three[1])) == 12
    assert three[0] != three[2]


def test_a_users_own_samplers_are_respected(processes):
    order = [3, 3, 9, 0, 15, 1, 1]
    results = processes.fit(SPEC, lambda c, size: DataLoader(dataset(), size, sampler=order), 3)
    assert_matches(results, expected(order, 3))
    batches = [[5, 4, 3, 2], [9]]
    results = processes.fit(
        SPEC, lambda: DataLoader(dataset(), batch_sampler=batches), 3, callbacks=[Rows()]
    )
    assert seen(results) == [[2, 3, 4, 5], [9]]


def test_a_loader_that_the_user_has_split_is_not_split_again(processes):
    def creator(config, batch_size):
        rows = torch.utils.data.Subset(dataset(), range(15))
        return DataLoader(rows, batch_size, sampler=DistributedSampler(rows, shuffle=False))

    assert_matches(processes.fit(SPEC, creator, 6), expected(slice(15), 6))


def test_generators_of_uneven_length_do_not_hang_and_lose_no_row(processes):
    own = [[[0, 1], [2], [3, 4]], [], [[5, 6, 7]]]

    def creator():
        for rows in own[dist.get_rank()]:
            yield torch.tensor(X[rows]), torch.tensor(Y[rows])

    results = processes.fit(SPEC, creator, 3, epochs=2, callbacks=[Rows()])
    batches = [[0, 1, 5, 6, 7], [2], [3, 4]] * 2
    assert seen(results) == batches
    torch.manual_seed(0)
    model = mlp()
    optimizer = SGD(model.parameters())
    for rows in batches:
        optimizer.zero_grad()
        nn.MSELoss()(model(torch.tensor(X[rows])), torch.tensor(Y[rows])).backward()
        optimizer.step()
    assert_matches(results, model.state_dict())


@pytest.mark.parametrize(
    ("creator", "message"),
    [
        (lambda: None, "returned None"),
        (list, "training data is empty"),
        (lambda: DataLoader([], 1), "training data is empty"),
        (lambda: [(1, 2)], "no tensor of rows"),
        (
            lambda: DataLoader(range(dist.get_rank() + 1)),
            r"different sizes on the workers: \[1, 2, 3\]",
        ),
    ],
)
def test_a_creator_that_gives_no_usable_data_is_explained(processes, creator, message):
    with pytest.raises(DataError, match=message):
        processes.fit(SPEC, creator, 3)
