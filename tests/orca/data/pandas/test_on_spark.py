import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

from learn.errors import ArgumentError, DataError
from orca.data import SparkXShards
from orca.data.pandas import read_csv, read_json, read_parquet
from tests.orca.data.pandas.helpers import concat_shards
from tests.orca.data.storage import places

pytestmark = pytest.mark.usefixtures("spark")

FRAME = pd.DataFrame({"id": range(40), "text": ['a "b",\nc'] * 40, "x": [1.0] * 39 + [None]})
TEXT = FRAME.to_csv(index=False, float_format="%g")


@pytest.mark.smoke
def test_a_folder_is_read_in_order_with_one_set_of_types(backend, save, tmp_path):
    folder = "my data [1],*"
    for name, part in {"a": FRAME[:2], "b": FRAME[:0], "c {x}": FRAME[2:]}.items():
        save(part.to_csv(index=False, float_format="%g"), f"{folder}/{name}.csv")
    save("", f"{folder}/_SUCCESS")
    shards = read_csv(tmp_path / folder)
    assert isinstance(shards, SparkXShards)
    assert len(shards.take(3)) == 2
    assert_frame_equal(concat_shards(shards.collect()), FRAME)


def test_a_large_file_is_cut_between_rows(save):
    frame = FRAME.assign(text=FRAME["text"] * 20_000)  # 8 MB
    shards = read_csv(save(frame.to_csv(index=False, float_format="%g")))
    assert shards.num_partitions() == len(shards.collect()) > 1
    assert_frame_equal(concat_shards(shards.collect()), frame)


def test_a_large_file_is_read_in_splits_without_a_shuffle(save):
    frame = FRAME.assign(text="x" * 200_000, x=1.5)  # 8 MB
    shards = read_csv(save(frame.to_csv(index=False)))
    assert b"Shuffled" not in shards.rdd.toDebugString()
    assert shards.num_partitions() == 2
    assert_frame_equal(concat_shards(shards.collect()), frame)


def test_json(save):
    shards = read_json(save(FRAME.to_json(orient="records", lines=True)))
    assert_frame_equal(concat_shards(shards.collect()), FRAME)


def test_an_executors_error_is_short_and_leaves_nothing_cached(spark, save):
    cached = spark.sparkContext._jsc.getPersistentRDDs
    before = set(cached())
    with pytest.raises(DataError, match=r"^Line 82 of .* has 4 fields"):
        read_csv(save(TEXT + "1,2,3,4\n"))
    with pytest.raises(DataError, match=r"^Column 'text' does not hold dates"):
        read_csv(save(TEXT), parse_dates=["text"], date_format="%Y")
    assert set(cached()) <= before


@pytest.mark.parametrize("backend", ["pandas"], indirect=True)
def test_sparks_options_need_its_backend(save, backend):
    with pytest.raises(ArgumentError, match=r"dateFormat.*pandas_read_backend = 'spark'"):
        read_csv(save(TEXT), dateFormat="d/M/y")


def test_sparks_own_options_reach_its_parsers(save):
    path = save('day;n;text\n02/01/2024;?;"a ""b"",\nc"\n03/01/2024;2;d\n')
    frame = concat_shards(
        read_csv(path, dateFormat="dd/MM/yyyy", nullValue="?", index_col="text").collect()
    )
    assert [str(day)[:10] for day in frame["day"]] == ["2024-01-02", "2024-01-03"]
    assert list(frame.index) == ['a "b",\nc', "d"]
    assert frame["n"].isna().tolist() == [True, False]
    with pytest.raises(DataError, match=r"schema.*02/01/2024") as caught:
        read_csv(path, schema="day int, n string, text string")
    assert len(str(caught.value)) < 700
    frame = concat_shards(
        read_json(save("{a: 1}\n{a: 2}\n"), allowUnquotedFieldNames=True).collect()
    )
    assert list(frame["a"]) == [1, 2]


def test_parquet_with_a_schema_keeps_the_order_of_names(tmp_path):
    folder = tmp_path / "my data [1],*"
    for name, part in {"k=1/a b": FRAME[:2], "k=1/a+{b}": FRAME[2:5], "k=2/a": FRAME[5:]}.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        part.to_parquet(folder / name)
    frame = concat_shards(read_parquet(folder, schema="id long, k int").collect())
    assert frame.to_dict("list") == {"id": list(range(40)), "k": [1] * 5 + [2] * 35}
    with pytest.raises(ArgumentError, match=r"schema has \['idd'\]"):
        read_parquet(folder, schema="idd long")


def test_parquet_that_spark_wrote(spark, tmp_path):
    from pyspark.ml.linalg import Vectors

    df = spark.createDataFrame([(n, Vectors.dense(n, 1)) for n in range(4)], ["id", "v"])
    df.write.parquet(str(tmp_path / "out"))
    frame = concat_shards(read_parquet(tmp_path / "out").collect())
    assert list(frame["v"]) == [Vectors.dense(n, 1) for n in range(4)]


def test_s3():
    with places.s3_server() as s3:
        s3.client.put_object(Bucket=places.BUCKET, Key="my data/a*.csv", Body=TEXT.encode())
        s3.client.put_object(Bucket=places.BUCKET, Key="my data/_SUCCESS", Body=b"")
        s3.client.put_object(Bucket=places.BUCKET, Key="a.parquet", Body=FRAME.to_parquet())
        assert_frame_equal(
            concat_shards(read_csv(f"s3://{places.BUCKET}/my data").collect()), FRAME
        )
        assert_frame_equal(
            concat_shards(read_parquet(f"s3a://{places.BUCKET}/a.parquet").collect()), FRAME
        )


def test_a_file_system_of_hadoops(save, tmp_path):
    save(TEXT, "a [1].csv")
    assert_frame_equal(
        concat_shards(read_csv(f"viewfs://test/mount/{tmp_path.name}").collect()), FRAME
    )


@pytest.mark.parametrize("options", [{}, {"schema": "`t.0` long, v double"}])
def test_names_rename_the_columns_of_json(save, options):
    path = save('{"t.0": 1, "v": 0.5}\n{"v": 1.5, "t.0": 2}\n')
    found = concat_shards(read_json(path, names=["time", "value"], **options).collect())
    assert found.to_dict("list") == {"time": [1, 2], "value": [0.5, 1.5]}
