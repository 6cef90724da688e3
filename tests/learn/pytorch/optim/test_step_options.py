"""Accumulation, clipping and half precision, compared with a plain loop in one process."""

import numpy as np
import pytest
import torch
from torch import nn

from learn.errors import ArgumentError
from learn.pytorch.data import devices
from learn.step_options import StepOptions
from orca.learn.pytorch._framework import STATE_FORMAT
from orca.learn.pytorch.callbacks import Callback, MainCallback
from tests.learn.pytorch.cases import parametrize_mostly_slow
from tests.learn.pytorch.workers import record, regression
from tests.learn.resume_points import EVERY_STEP, attempts

X, Y = regression(25)
CLASSES = np.arange(25) % 3


def model(config=None):
    return nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, (config or {}).get("outputs", 1)))


def spec(loss=nn.MSELoss, outputs=1, **step_options):
    return {
        "model": model,
        "optimizer": lambda model, config: torch.optim.SGD(model.parameters(), 0.05),
        "loss": loss,
        "config": {"outputs": outputs},
        "step_options": StepOptions(**step_options),
    }


def alone(loss, y, outputs=1, clip=None, kind=None, scaler=None):
    torch.manual_seed(0)
    trained, scaler = (
        model({"outputs": outputs}),
        scaler or torch.amp.GradScaler("cpu", enabled=False),
    )
    optimizer = torch.optim.SGD(trained.parameters(), 0.05)
    for features, labels in zip(torch.tensor(X).split(12), torch.tensor(y).split(12), strict=True):
        optimizer.zero_grad()
        with torch.autocast("cpu", kind, enabled=kind is not None):
            output = trained(features)
        scaler.scale(loss(output.float(), labels)).backward()
        scaler.unscale_(optimizer)
        if clip:
            assert nn.utils.clip_grad_norm_(trained.parameters(), clip) > clip
        scaler.step(optimizer)
        scaler.update()
    return trained.state_dict()


@parametrize_mostly_slow("workers", [1, 3], quick=[1])
@parametrize_mostly_slow(
    ("loss", "y", "outputs"),
    [
        (nn.MSELoss(), Y, 1),
        (nn.MSELoss(reduction="sum"), Y, 1),
        (nn.CrossEntropyLoss(torch.tensor([0.2, 1.0, 3.0])), CLASSES, 3),
        (nn.CrossEntropyLoss(ignore_index=1), CLASSES, 3),
    ],
    quick=[2],
    ids=["mean", "sum", "weighted", "ignoring"],
)
def test_a_step_in_parts_equals_the_whole_step(processes, loss, y, outputs, workers):
    parts, whole = (
        processes.fit(spec(loss, outputs, accumulate_steps=count), (X, y), 12, workers=workers)
        for count in (3, 1)
    )
    for result in parts:
        torch.testing.assert_close(result.weights, alone(loss, y, outputs), rtol=1e-5, atol=1e-6)
    for key in ("train_loss", "last_train_loss", "num_samples", "batch_count"):
        expected = whole[0].stats[0].overall[key]
        assert parts[0].stats[0].overall[key] == pytest.approx(expected, rel=1e-5)


def test_the_model_sees_parts_the_hooks_the_whole_and_gradients_are_exchanged_once(processes):
    class Watching(Callback):
        def before_run(self, runner):
            runner.model.register_forward_pre_hook(lambda _, args: record(runner, len(args[0])))
            stock = runner.train_state.strategy.all_reduce

            def all_reduce(tensor):
                record(runner, "gradients") if tensor.numel() > 41 else None
                stock(tensor)

            runner.train_state.strategy.all_reduce = all_reduce

        def after_train_iter(self, runner):
            record(runner, (len(runner.batch[0]), len(runner.output), len(runner.target)))

    results = processes.fit(spec(accumulate_steps=2), (X[:15], Y[:15]), 15, callbacks=[Watching()])
    assert [result.records for result in results] == [[2, 3, "gradients", (5, 5, 5)]] * 3


def test_rows_weights_follow_their_parts(processes):
    data = X, Y, np.arange(25.0)
    parts, whole = (processes.fit(spec(accumulate_steps=n), data, 12)[0] for n in (4, 1))
    torch.testing.assert_close(parts.weights, whole.weights, rtol=1e-5, atol=1e-6)


def test_a_batch_whose_rows_are_not_first_cannot_be_cut(processes):
    def batches(config):
        return [(torch.ones(4, 3), torch.ones(1, 4))]

    with pytest.raises(ArgumentError, match=r"of 4 rows holds a tensor of the shape \(1, 4\)"):
        processes.fit(spec(accumulate_steps=2), batches, 4, workers=1)


class OwnBackward(MainCallback):
    def on_iter_backward(self, runner):
        runner.optimizer.zero_grad()
        runner.loss.backward()
        runner.optimizer.step()


@parametrize_mostly_slow(
    ("parts", "callbacks"), [(1, None), (2, None), (1, [OwnBackward()])], quick=[1]
)
def test_the_global_gradient_is_clipped(processes, parts, callbacks):
    clipped = spec(clip_grad_norm=0.05, accumulate_steps=parts)
    for result in processes.fit(clipped, (X, Y), 12, callbacks=callbacks):
        expected = alone(nn.MSELoss(), Y, clip=0.05)
        torch.testing.assert_close(result.weights, expected, rtol=1e-5, atol=1e-6)


def test_sparse_gradients_are_clipped(processes):
    def table(sparse):
        return spec(clip_grad_norm=0.05) | {"model": lambda: nn.Embedding(3, 1, sparse=sparse)}

    sparse, dense = (processes.fit(table(flag), (CLASSES, Y), 12)[0] for flag in (True, False))
    torch.testing.assert_close(sparse.weights, dense.weights, rtol=1e-5, atol=1e-6)


@parametrize_mostly_slow(
    ("name", "kind"), [("bf16", torch.bfloat16), ("fp16", torch.float16)], quick=[1]
)
def test_half_precision_is_torchs_own(processes, name, kind):
    scaler = torch.amp.GradScaler("cpu", enabled=name == "fp16")
    expected = alone(nn.MSELoss(), Y, clip=0.05, kind=kind, scaler=scaler)
    [one], many = (
        processes.fit(spec(precision=name, clip_grad_norm=0.05), (X, Y), 12, workers=n)
        for n in (1, 3)
    )
    torch.testing.assert_close(one.weights, expected, rtol=0, atol=1e-7)
    assert not torch.equal(one.weights["0.weight"], alone(nn.MSELoss(), Y, clip=0.05)["0.weight"])
    assert one.state.get("scaler", {}) == scaler.state_dict()
    for result in many:
        torch.testing.assert_close(result.weights, many[0].weights, rtol=0, atol=0)
        torch.testing.assert_close(result.weights, expected, rtol=0, atol=1e-2)


def test_a_step_that_overflows_on_one_worker_is_skipped_by_all_and_the_scale_is_kept(processes):
    y = Y.copy()
    y[0] = 1e4
    half = spec(precision="fp16")
    results = processes.fit(half, (X, y), 12, epochs=2, resume_point=EVERY_STEP)
    scales = {result.state["scaler"]["scale"] for result in results}
    assert len(scales) == 1
    assert scales.pop() <= 2**16 / 4
    assert all(weight.isfinite().all() for weight in results[0].weights.values())
    resume_point = attempts(results[0].sent, STATE_FORMAT)[1, 1]
    resumed = processes.fit(half, (X, y), 12, epochs=2, resume_point=resume_point)[0]
    assert resumed.state["scaler"] == results[0].state["scaler"]
    torch.testing.assert_close(resumed.weights, results[0].weights, rtol=0, atol=0)


def test_fp16_takes_a_fused_optimizer_and_one_with_nothing_to_train(processes):
    def optimizers(model, config):
        model[0].requires_grad_(False)
        return [
            torch.optim.SGD(part.parameters(), 0.05, fused=config["fused"]) for part in model[::2]
        ]

    fused, plain = (
        processes.fit(
            spec(precision="fp16", clip_grad_norm=0.05)
            | {"optimizer": optimizers, "config": {"fused": flag}},
            (X, Y),
            12,
        )[0]
        for flag in (True, False)
    )
    torch.testing.assert_close(fused.weights, plain.weights, rtol=0, atol=1e-6)


def test_parts_overflow_no_sooner_than_the_whole_step_and_a_filler_knows_itself(processes):
    class Noting(MainCallback):
        def on_train_forward(self, runner):
            record(runner, runner.is_filler)
            super().on_train_forward(runner)

    wide = spec(outputs=4096, precision="fp16", accumulate_steps=2)
    results = processes.fit(wide, (X[:7], np.tile(Y[:7], 4096)), 6, callbacks=[Noting()])
    assert results[0].state["scaler"]["scale"] == 2**16
    assert [result.records[-1] for result in results] == [False, True, True]


def test_an_object_with_a_to_method_is_moved_as_a_whole():
    packed = nn.utils.rnn.pack_sequence([torch.ones(2), torch.ones(1)])
    [ours, rest] = devices.to_device([packed, {"a": (torch.ones(1), "text")}], "meta")
    assert (ours.data.is_meta, ours.batch_sizes.is_cpu) == (True, True)
    assert (rest["a"][0].is_meta, rest["a"][1]) == (True, "text")
