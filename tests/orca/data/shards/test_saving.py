"""Saved shards keep opening, and run no code unless they are trusted."""

import datetime
import decimal
import pickle
import shutil
from fractions import Fraction
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from pyspark.ml.linalg import Vectors

from orca import OrcaContext
from orca.data import SparkXShards, XShards
from orca.data._shards.unpickling import RestrictedSerializer
from orca.errors import CheckpointError
from tests.orca.data.shards.samples import shards_of

SAMPLE = Path(__file__).parents[3] / "fixtures" / "shards-format-1"


@pytest.mark.parametrize("protocol", [4, 5])
def test_what_shards_usually_hold_needs_no_trust(protocol):
    days = pd.date_range("2024-01-01", periods=2)
    frame = pd.DataFrame(
        {
            "text": ["a", None],
            "gaps": pd.array([1, None], "Int64"),
            "kind": pd.Categorical(["x", "y"]),
            "zoned": days.tz_localize("Europe/Paris"),
            "span": days - days[0],
            "bin": pd.cut([1, 2], 2),
            "month": days.to_period("M"),
            "objects": [decimal.Decimal("1.5"), datetime.date(2024, 1, 1)],
            "missing": pd.array([pd.NA, pd.NaT], object),
            "stamp": pd.array([days[0], np.float32(1)], object),
            "vector": [Vectors.dense(1, 2), Vectors.sparse(2, [0], [1])],
        }
    )
    indexed = [frame, frame.set_axis(days), frame.set_index(["kind", "span"])]
    others = [{"x": (np.eye(2), np.array(["a"])), "y": {1}}, frame["text"], Image.new("L", (1, 1))]
    loaded = RestrictedSerializer().loads(pickle.dumps([indexed, others], protocol))
    for ours, theirs in zip(loaded[0], indexed, strict=True):
        assert repr(ours) == repr(theirs)
        assert list(ours.dtypes) == list(theirs.dtypes)
    assert repr(loaded[1][:2]) == repr(others[:2])
    assert loaded[1][2] == others[2]


@pytest.mark.parametrize("thing", [Fraction(1, 2), pd.read_pickle, np.load, pd.HDFStore, str.upper])
def test_anything_else_is_refused(thing):
    with pytest.raises(CheckpointError, match="trusted=True"):
        RestrictedSerializer().loads(pickle.dumps(thing))


def test_saved_tuples_are_rows_only_if_they_were(fake_sc, tmp_path):
    def length(name):
        return len(XShards.load_pickle(tmp_path / name, trusted=True))

    arrays = np.zeros((10, 2)), np.zeros(10)
    XShards.partition(arrays, 2).save_pickle(tmp_path / "rows")
    shards_of(fake_sc, [[arrays]]).save_pickle(tmp_path / "example")
    assert (length("rows"), length("example")) == (10, 1)
    (tmp_path / "rows" / "_orca.json").write_text('{"format": 1}')
    assert length("rows") == 2


@pytest.mark.parametrize("header", ['{"format": 1', "[]", '{"holds": "nothing"}'])
def test_a_damaged_header_is_named(fake_sc, tmp_path, header):
    XShards.partition(np.zeros(2)).save_pickle(tmp_path / "saved")
    (tmp_path / "saved" / "_orca.json").write_text(header)
    with pytest.raises(CheckpointError, match=r"_orca\.json is damaged"):
        XShards.load_pickle(tmp_path / "saved")


@pytest.mark.smoke
def test_the_sample_of_format_1_opens_and_a_newer_format_is_refused(spark, tmp_path):
    arrays, frame = XShards.load_pickle(SAMPLE).collect()
    np.testing.assert_equal(arrays, {"x": np.eye(2), "y": np.array([3, 4])})
    assert frame.to_dict("list") == {"a": [1, 2], "b": [0.5, 1.5]}
    newer = shutil.copytree(SAMPLE, tmp_path / "newer")
    (newer / "_orca.json").write_text('{"format": 2}')
    with pytest.raises(CheckpointError, match="newer orca"):
        XShards.load_pickle(newer)


@pytest.mark.slow
def test_trust_lets_other_objects_through(spark, tmp_path, monkeypatch):
    path = tmp_path / "saved"
    SparkXShards(spark.sparkContext.parallelize([Fraction(1, 2)], 1)).save_pickle(path)
    with pytest.raises(CheckpointError, match=r"fractions\.Fraction"):
        XShards.load_pickle(path)
    assert XShards.load_pickle(path, trusted=True).collect() == [Fraction(1, 2)]
    monkeypatch.setattr(OrcaContext, "trust_saved_code", True)
    assert XShards.load_pickle(path).collect() == [Fraction(1, 2)]
