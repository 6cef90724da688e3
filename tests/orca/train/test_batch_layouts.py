"""What a batch looks like, as arrays, torch's tensors and TensorFlow's."""

import numpy as np
import pyarrow as pa
import pytest

from orca.errors import ArgumentError, DataError
from tests.orca.train.fake_worker import ids, shard

DATA = {
    "id": pa.array(range(6), pa.int16()),
    "a.b `c`": np.arange(6) + 0.1,
    "pair": [[n, -n] for n in np.arange(6.0)],
    "text": list("abcdéf"),
}


def test_arrays_keep_their_names_text_and_precision():
    batch = next(shard(DATA | {"gaps": [None, 1] * 3}).iter_batches(5, shuffle=False))
    assert batch["id"].dtype == np.int64
    assert batch["a.b `c`"].tolist() == [0.1, 1.1, 2.1, 3.1, 4.1]
    assert batch["pair"].shape == (5, 2)
    assert batch["text"].tolist() == list("abcdé")
    assert batch["gaps"].tolist() == [None, 1, None, 1, None]


def test_changing_a_batch_leaves_the_next_epoch_alone():
    own = shard(DATA)
    for batch in own.iter_batches(6, shuffle=False):
        batch["id"][:] = 0
    assert ids(own.iter_batches(6, shuffle=False)) == [list(range(6))]


def test_torch_gets_dicts_or_the_models_arguments():
    import torch

    def first(**options):
        return next(iter(shard(DATA).to_torch(2, shuffle=False, **options)))

    batch = first()
    assert (batch["id"].dtype, batch["pair"].dtype) == (torch.int64, torch.float32)
    assert batch["text"] == ["a", "b"]
    x, y = first(feature_cols=["id", "pair"], label_cols="id")
    assert (x.tolist(), y.tolist(), y.dtype) == ([[0, 0, 0], [1, 1, -1]], [0, 1], torch.int64)
    stacked, alone = first(feature_cols=[["pair", "a.b `c`"], "id"])
    assert (stacked.shape, alone.shape) == ((2, 3), (2,))
    assert first(feature_cols={"words": "text"}) == {"words": ["a", "b"]}
    coded = first(transform=lambda b: {"codes": np.array([ord(t) for t in b["text"]])})
    assert torch.equal(coded["codes"], torch.tensor([97, 98]))


def test_a_loader_takes_its_epoch_from_a_trainer_also_after_iter():
    expected = [ids(epoch.iter_batches(2)) for epoch in shard(DATA).iter_epochs(5)]
    loader = shard(DATA).to_torch(2, first_step=1)
    batches = iter(loader)
    loader.sampler.set_epoch(3)
    assert (len(loader), ids(batches), ids(loader)) == (3, expected[3][1:], expected[4])


def test_a_loader_moves_tensors_to_its_device():
    batch = next(iter(shard(DATA).to_torch(2, device="meta")))
    assert batch["pair"].is_meta
    assert len(batch["text"]) == 2
    x, y = next(iter(shard(DATA).to_torch(2, device="meta", transform=as_a_list)))
    assert (x.is_meta, y.is_meta) == (True, True)


def as_a_list(batch):
    import torch

    return [torch.tensor(batch["pair"]), batch["id"]]


def test_large_unsigned_integers_never_wrap():
    own = shard({"id": np.array([2**63 + 5], np.uint64), "small": np.array([5], np.uint64)})
    assert ids(own.iter_batches()) == [[2**63 + 5]]
    assert ids(own.to_torch(transform=lambda b: {"id": b["id"] % 10})) == [[(2**63 + 5) % 10]]
    assert str(next(iter(own.to_torch(columns=["small"])))["small"].dtype) == "torch.int64"
    for options in ({}, {"feature_cols": "id"}):
        with pytest.raises(DataError, match=r"'id' has values of 2\*\*63"):
            list(own.to_torch(**options))


@pytest.mark.slow
def test_tensorflow_names_the_remedy_for_shapes_that_vary():
    import tensorflow as tf

    def padded(batch):
        return np.zeros((len(batch["id"]), batch["id"].max() + 1), np.int64)

    options = {"transform": padded, "shuffle": False}
    with pytest.raises(tf.errors.OpError, match="Pass output_signature="):
        list(shard(DATA).to_tf(3, **options))
    given = shard(DATA).to_tf(3, output_signature=tf.TensorSpec((None, None), tf.int64), **options)
    assert [batch.shape[1] for batch in given] == [3, 6]


@pytest.mark.parametrize(
    ("column", "words"),
    [([1, None], "1 null"), ([[1], [1, 2]], "different lengths"), ([1.0, np.nan], "allow_nan")],
)
def test_a_column_that_cannot_be_a_tensor_is_named(column, words):
    own = shard({"bad": column, "good": [1, 2]})
    with pytest.raises(DataError, match=f"'bad'.*{words}"):
        own.to_torch()
    with pytest.raises(ArgumentError, match="not both"):
        own.to_torch(columns=["good"], feature_cols=["good"])
    assert len(own.to_torch(columns=["good"])) == 1


@pytest.mark.slow
def test_tensorflow_gets_the_same_epochs_with_known_shapes():
    dataset = shard(DATA).to_tf(4)
    assert int(dataset.cardinality()) == 2
    assert dataset.element_spec["pair"].shape.as_list() == [None, 2]
    expected = [ids(epoch.iter_batches(4)) for epoch in shard(DATA).iter_epochs(2)]
    assert [ids(dataset.as_numpy_iterator()) for _ in range(2)] == expected
    pairs = shard(DATA).to_tf(6, feature_cols="text", label_cols="id", shuffle=False)
    ((x, y),) = pairs.as_numpy_iterator()
    assert (b"".join(x).decode(), y.tolist()) == ("abcdéf", list(range(6)))
