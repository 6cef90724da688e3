"""A plain torch loop in one process, with which the tests compare the results of workers."""

from functools import partial

import torch
from torch import nn

SGD = partial(torch.optim.SGD, lr=0.05, momentum=0.9, weight_decay=0.1)


def mlp():
    return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1))


SPEC = {"model": mlp, "optimizer": SGD, "loss": nn.MSELoss}


def plain_step(model, optimizer, loss, step):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def plain_loop(model, optimizer, criterion, x, y, batch_size, step=plain_step, epochs=1):
    torch.manual_seed(0)
    model = model()
    optimizer = optimizer(model.parameters())
    x, y = torch.tensor(x), torch.tensor(y)
    x = x.to(next(model.parameters()).dtype) if x.is_floating_point() else x
    for number, start in enumerate(list(range(0, len(x), batch_size)) * epochs):
        rows = slice(start, start + batch_size)
        step(model, optimizer, criterion(model(x[rows]), y[rows]), number)
    return model.state_dict()


def assert_matches(results, expected, tolerance=1e-5):
    """Asserts that rank 0 has the expected weights, and that all workers have the same bits."""
    torch.testing.assert_close(results[0].weights, expected, rtol=tolerance, atol=tolerance)
    for other in results[1:]:
        torch.testing.assert_close(other.weights, results[0].weights, rtol=0, atol=0)


def assert_trains_as_plain_loop(
    processes, model, optimizer, criterion, x, y, batch_size=5, step=plain_step, **arguments
):
    """Asserts that a fit on the workers gives the weights of `plain_loop`."""
    spec = {"model": model, "optimizer": optimizer, "loss": criterion}
    results = processes.fit(spec, (x, y), batch_size, **arguments)
    assert_matches(results, plain_loop(model, optimizer, criterion, x, y, batch_size, step))
