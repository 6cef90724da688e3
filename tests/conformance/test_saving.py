"""What is saved continues exactly, and what cannot be loaded changes nothing."""

import numpy as np
import pytest

from orca.errors import ArgumentError, CheckpointError
from tests.conformance.reference import assert_close, problem


def test_two_epochs_and_two_more_equal_four(kit, tmp_path):
    x, y, weights = problem(20)
    path = str(tmp_path / f"a folder's name/model{kit.suffix}")
    straight = kit.linear(weights, "mse", adam=True, seed=5)
    kit.fit(straight, (x, y), epochs=4, batch_size=6)

    first = kit.linear(weights, "mse", adam=True, seed=5)
    kit.fit(first, (x, y), epochs=2, batch_size=6)
    first.save(path)
    second = kit.linear(0 * weights, "mse", adam=True, seed=None)
    second.load(path)
    assert_close(kit.weights(second), kit.weights(first))
    for estimator in (second, first):  # the first has lost its workers to the second meanwhile
        kit.fit(estimator, (x, y), epochs=2, batch_size=6)
        assert_close(kit.weights(estimator), kit.weights(straight))


@pytest.mark.parametrize("damage", ["cut short", "one bit", "foreign", "missing"])
@pytest.mark.workerless
def test_a_bad_file_is_refused_and_changes_nothing(kit, tmp_path, damage):
    weights = np.full((3, 1), 0.5)
    path = tmp_path / f"model{kit.suffix}"
    kit.linear(weights * 3, "mse").save(str(path))
    content = path.read_bytes()
    if damage == "missing":
        path.unlink()
    elif damage == "one bit":
        at = content.index(np.float32([1.5] * 3).tobytes())
        path.write_bytes(content[:at] + b"\x01" + content[at + 1 :])
    else:
        path.write_bytes(content[: len(content) // 2] if damage == "cut short" else b"a,b\n1,2\n")

    estimator = kit.linear(weights, "mse")
    with pytest.raises(CheckpointError, match=path.name):
        estimator.load(str(path))
    assert_close(kit.weights(estimator)[:1], [weights])


@pytest.mark.workerless
def test_a_failed_save_leaves_the_old_file_whole(kit, tmp_path, monkeypatch):
    path = tmp_path / f"model{kit.suffix}"
    kit.linear(np.ones((3, 1)), "mse").save(str(path))
    before = path.read_bytes()

    def full_disk(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.fsync", full_disk)
    with pytest.raises(CheckpointError, match="No space left"):
        kit.linear(np.zeros((3, 1)), "mse").save(str(path))
    assert path.read_bytes() == before
    assert list(tmp_path.iterdir()) == [path]


def test_a_loaded_optimizer_never_overrides_a_new_rate(kit, tmp_path):
    x, y, weights = problem(8)
    first = kit.linear(weights, "mse")
    kit.fit(first, (x, y), batch_size=8)
    first.save_checkpoint(path := str(tmp_path / "model.ckpt"))
    second = kit.linear(0 * weights, "mse", rate=0.01)
    second.load_checkpoint(path)
    with pytest.raises(ArgumentError, match=r"is 0\.1\d* in the file and 0\.0.*load_weights"):
        kit.fit(second, (x, y), batch_size=8)

    second.load_weights(path)
    kit.fit(second, (x, y), batch_size=8)
    trained, bias = kit.weights(first)
    errors = x @ trained + bias - y[:, None]
    steps = [0.01 * 2 * x.T @ errors / 8, 0.01 * 2 * errors.mean(0)]
    assert_close(kit.weights(second), [trained - steps[0], bias - steps[1]])
