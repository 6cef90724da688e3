"""Tests that tasks reach a store with the driver's connector, settings and delegation tokens."""

import shutil
import subprocess
from pathlib import Path

import fsspec
import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

from orca import OrcaContext, init_orca_context, stop_orca_context
from orca.data import XShards, read_images
from orca.data.pandas import read_csv, read_json, read_parquet
from orca.errors import ArgumentError, DataError
from tests.orca.data.pandas.helpers import concat_shards

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("spark")]

FRAME = pd.DataFrame({"id": range(4), "text": list("abcd")})
GS, ABFSS = "gs://bucket", "abfss://container@account"


@pytest.fixture(scope="module")
def spark(tmp_path_factory):
    """Starts Spark with a connector that is only in spark.jars, and sets its key at run time."""
    import pyspark

    folder, jars = tmp_path_factory.mktemp("connector"), Path(pyspark.__file__).with_name("jars")
    javac = ("java", "--module", "jdk.compiler/com.sun.tools.javac.Main", "-proc:none")
    class_path = ":".join(map(str, jars.glob("hadoop-client-*.jar")))
    source = Path(__file__).with_name("CloudFileSystem.java")
    subprocess.run(
        [*javac, "-cp", class_path, "-d", folder / "out", source], check=True, timeout=120
    )
    jar = Path(shutil.make_archive(folder / "cloud", "zip", folder / "out")).rename(
        folder / "c.jar"
    )
    conf = {f"spark.hadoop.fs.{scheme}.impl": "CloudFileSystem" for scheme in ("gs", "abfss")}
    conf |= {
        "spark.jars": str(jar),
        "spark.hadoop.fs.cloud.key": "wrong",
        "spark.ui.enabled": False,
    }
    with pytest.MonkeyPatch.context() as patch:
        # Hadoop wants a default realm once Kerberos is on. Nothing here contacts the KDC.
        realm = "-Djava.security.krb5.realm=TEST -Djava.security.krb5.kdc=127.0.0.1"
        patch.setenv("JAVA_TOOL_OPTIONS", realm)
        sc = init_orca_context(cluster_mode="local", cores=1, conf=conf)
        sc._jvm.System.setProperty("cloud.login", "true")
        sc._jsc.hadoopConfiguration().set("fs.cloud.key", "right")
        yield OrcaContext.get_spark_session()
        stop_orca_context()


@pytest.fixture
def table(tmp_path):
    FRAME.to_csv(tmp_path / "a.csv", index=False)
    return tmp_path / "a.csv"


def test_tables(table, tmp_path):
    FRAME.to_json(tmp_path / "a.json", orient="records", lines=True)
    FRAME.to_parquet(tmp_path / "a.parquet")
    for shards in (
        read_csv(f"{GS}{table}"),
        read_json(f"{ABFSS}{tmp_path}/a.json"),
        read_parquet(f"{ABFSS}{tmp_path}/a.parquet"),
    ):
        assert_frame_equal(concat_shards(shards.collect()), FRAME)


def test_images_and_their_targets_on_two_stores(tmp_path):
    from PIL import Image

    Image.new("RGB", (1, 1), (1, 2, 3)).save(tmp_path / "a.bmp")
    Image.new("L", (1, 1), 7).save(tmp_path / "a.png")
    shards = read_images(f"{GS}{tmp_path}", target_path=f"{ABFSS}{tmp_path}", image_type=".bmp")
    [(image, target)] = shards.collect()
    assert (image.getpixel((0, 0)), target.getpixel((0, 0))) == ((1, 2, 3), 7)


def test_saved_shards(tmp_path):
    shards = XShards.partition(np.arange(4), 1)
    shards.save_pickle(f"{GS}{tmp_path}/shards")
    assert XShards.load_pickle(f"{GS}{tmp_path}/shards").collect()[0].tolist() == [0, 1, 2, 3]
    with pytest.raises(ArgumentError, match=r"no connector for it.*spark\.jars"):
        shards.save_pickle("memory://shards")


def test_a_setting_of_the_sql_session(spark, table):
    spark.conf.set("fs.lake.impl", "CloudFileSystem")
    assert_frame_equal(concat_shards(read_csv(f"lake://bucket{table}").collect()), FRAME)


def test_a_token_that_spark_holds(spark, table):
    address, hadoop = f"gs://secure-held{table}", spark._jvm.org.apache.hadoop
    with pytest.raises(DataError, match="no delegation token"):
        read_csv(address)
    files = hadoop.fs.Path(address).getFileSystem(spark._jsc.hadoopConfiguration())
    hadoop.security.UserGroupInformation.getCurrentUser().addToken(files.getDelegationToken(""))
    assert_frame_equal(concat_shards(read_csv(address).collect()), FRAME)


def test_with_kerberos_the_driver_gets_a_token_that_spark_lacks(spark, table):
    users = spark._jvm.org.apache.hadoop.security.UserGroupInformation
    configuration = spark._jsc.hadoopConfiguration()
    configuration.set("hadoop.security.authentication", "kerberos")
    try:
        users.setConfiguration(configuration)
        assert_frame_equal(concat_shards(read_csv(f"gs://secure-new{table}").collect()), FRAME)
    finally:
        configuration.set("hadoop.security.authentication", "simple")
        users.setConfiguration(configuration)


def test_the_drivers_configuration_of_fsspec(table, tmp_path, monkeypatch):
    archive = shutil.make_archive(tmp_path / "archive", "tar", tmp_path, table.name)
    monkeypatch.setitem(fsspec.config.conf, "tar", {"fo": archive})
    assert_frame_equal(concat_shards(read_csv("tar:///a.csv").collect()), FRAME)
