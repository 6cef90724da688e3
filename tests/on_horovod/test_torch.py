"""What is particular to torch on Horovod. The conformance suite has the rest."""

import copy
import os
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

from orca.errors import ArgumentError, WorkerError
from orca.learn.pytorch import Estimator
from orca.learn.pytorch.callbacks import Callback, MainCallback
from tests.conformance.reference import assert_close, in_order, problem

pytestmark = [pytest.mark.horovod, pytest.mark.usefixtures("context")]

X, Y, WEIGHTS = problem(22)
IN_ORDER = {"batch_size": 7, "shuffle": False}
ADAMW = partial(torch.optim.AdamW, weight_decay=0.5)


@pytest.fixture(scope="module")
def ported():
    """Imports the creators late, so that this file can be collected without Horovod."""
    from tests.on_horovod import ported_torch

    return ported_torch


def linear():
    model = nn.Linear(3, 1)
    model.load_state_dict({"weight": torch.tensor(WEIGHTS.T), "bias": torch.zeros(1)})
    return model


def one_process(model, optimizer, x=X, epochs=1, clip=None):
    """The weights from a plain torch loop."""
    optimizer = optimizer(model.parameters(), 0.1)
    x, y = torch.tensor(x), torch.tensor(Y).float()[:, None]
    for rows in in_order(len(x), 7, epochs):
        optimizer.zero_grad()
        inputs = x[rows].float() if x.is_floating_point() else x[rows]
        nn.functional.mse_loss(model(inputs), y[rows]).backward()
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()
    return [parameter.detach().float().numpy().T for parameter in model.parameters()]


def test_neither_the_broadcasts_nor_a_look_on_the_driver_change_the_result(ported):
    def harmless():
        return {"gradient_predivide_factor": 2.0, "groups": 1, "sparse_as_dense": True}

    estimator = ported.estimator(WEIGHTS, optimizer=ADAMW, options=harmless)
    assert_close(ported.weights_of(estimator), [WEIGHTS, [0]])  # there, hvd.size() is 1
    estimator.fit((X, Y), **IN_ORDER)
    assert_close(ported.weights_of(estimator), one_process(linear(), ADAMW))


def test_workers_start_from_rank_0s_weights_if_the_creator_is_not_seeded():
    def unseeded(config):
        model = nn.Linear(3, 1)
        model.bias.data += np.random.default_rng().normal()
        return model

    class CompareBiases(Callback):
        def before_run(self, runner):
            import horovod.torch as hvd

            first, second = hvd.allgather_object(runner.model.bias.item())
            assert first == second

    estimator = Estimator.from_torch(
        model=unseeded, optimizer=ADAMW, loss=nn.MSELoss, backend="horovod", workers_per_node=2
    )
    estimator.fit((X, Y), callbacks=[CompareBiases()], **IN_ORDER)


def test_horovods_recipe_for_clipping_sees_the_global_gradient(ported):
    class Clipping(MainCallback):
        def on_iter_backward(self, runner):
            runner.optimizer.zero_grad(set_to_none=True)  # which the wrapper does not take
            runner.loss.backward()
            runner.optimizer.synchronize()
            nn.utils.clip_grad_norm_(runner.model.parameters(), 0.5)
            with runner.optimizer.skip_synchronize():
                runner.optimizer.step()

    estimator = ported.estimator(WEIGHTS)
    estimator.fit((X, Y), callbacks=[Clipping()], **IN_ORDER)
    assert_close(ported.weights_of(estimator), one_process(linear(), torch.optim.SGD, clip=0.5))


@pytest.mark.parametrize(
    ("option", "shown"),
    [
        (lambda hvd: {"op": hvd.Adasum}, "op=hvd.Adasum"),
        (lambda hvd: {"op": hvd.Sum}, "op=hvd.Sum"),
        (lambda hvd: {"compression": hvd.Compression.fp16}, "compression=FP16Compressor"),
        (lambda hvd: {"backward_passes_per_step": 2}, "backward_passes_per_step=2"),
        (lambda hvd: {"process_set": hvd.ProcessSet([0])}, "process_set=ProcessSet"),
    ],
    ids=["adasum", "sum", "compression", "passes", "process set"],
)
def test_an_option_that_would_change_the_result_is_refused_by_name(ported, option, shown):
    estimator = ported.estimator(WEIGHTS, options=partial(option, ported.hvd))
    for call in (estimator.get_model, partial(estimator.fit, (X, Y))):  # alone, and on workers
        with pytest.raises(
            ArgumentError, match=rf"cannot honour hvd.DistributedOptimizer\({shown}"
        ):
            call()


def test_sparse_gradients_and_bfloat16(ported):
    class Mixed(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding(9, 1, sparse=True)
            self.shift = nn.Parameter(torch.ones(1, dtype=torch.bfloat16))

        def forward(self, ids):
            return self.table(ids) + self.shift.float()

    model, ids = Mixed(), np.arange(22) % 9
    estimator = Estimator.from_torch(
        model=model,
        optimizer=ported.wrapped,
        loss=nn.MSELoss,
        backend="horovod",
        workers_per_node=2,
    )
    estimator.fit((ids, Y), **IN_ORDER)
    trained = estimator.get_model()
    assert trained.shift.dtype == torch.bfloat16
    expected = one_process(copy.deepcopy(model), torch.optim.SGD, ids)
    for before, after, plain in zip(
        model.parameters(), trained.parameters(), expected, strict=True
    ):
        assert (after - before).abs().max() > 0.1
        np.testing.assert_allclose(after.detach().float().numpy().T, plain, atol=0.02)


def test_the_cause_is_reported_while_a_peer_waits_in_the_users_own_collective(ported, tmp_path):
    hvd = ported.hvd

    class Averaging(Callback):
        def after_train_epoch(self, runner):
            if runner.rank == 1:
                (tmp_path / "patience").write_text(os.environ["HOROVOD_GLOO_TIMEOUT_SECONDS"])
                raise KeyError("the user's bug")
            hvd.allreduce(torch.ones(1))

    with pytest.raises(WorkerError, match="rank 1 raised KeyError"):
        ported.estimator(WEIGHTS).fit((X, Y), callbacks=[Averaging()])
    assert (tmp_path / "patience").read_text() == "1800"  # the estimator's, and not Gloo's 30


def test_a_checkpoint_goes_from_either_backend_to_the_other(ported, tmp_path):
    native = Estimator.from_torch(
        model=nn.Linear(3, 1), optimizer=partial(ADAMW, lr=0.1), loss=nn.MSELoss, workers_per_node=2
    )

    def unscaled(parameters, rate):  # fit after load compares the rates that the driver sees
        return ADAMW(parameters, 0.1)

    first, last = (ported.estimator(WEIGHTS, optimizer=unscaled) for _ in range(2))
    for source, target in ((first, native), (native, last)):
        source.fit((X, Y), **IN_ORDER)
        target.load(source.save(tmp_path / "model.pt"))
    last.fit((X, Y), **IN_ORDER)
    assert_close(ported.weights_of(last), one_process(linear(), ADAMW, epochs=3))


def test_a_loaded_file_keeps_its_rate_on_another_number_of_workers(ported, tmp_path):
    two = ported.estimator(WEIGHTS)
    two.fit((X, Y), **IN_ORDER)
    one = ported.estimator(WEIGHTS, workers=1)  # whose creator would give half the rate
    one.load(two.save(tmp_path / "model.pt"))
    one.fit((X, Y), **IN_ORDER)
    assert_close(ported.weights_of(one), one_process(linear(), torch.optim.SGD, epochs=2))


def test_a_finished_run_is_not_reused_where_the_creator_gives_another_rate(ported, tmp_path):
    for workers in (1, 2):
        estimator = ported.estimator(WEIGHTS, workers=workers, model_dir=tmp_path)
        estimator.fit((X, Y), resume=True, **IN_ORDER)
    assert_close(ported.weights_of(estimator), one_process(linear(), torch.optim.SGD))
