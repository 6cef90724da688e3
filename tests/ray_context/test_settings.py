"""What init_orca_context, OrcaContext and `import orca` do before anything starts."""

import os
import socket
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import orca
from orca import OrcaContext, init_orca_context, stop_orca_context
from orca.data._blocks.transfer import spark_to_blocks
from orca.errors import ContextError
from orca.ray import OrcaRayContext, RayOnSparkContext
from ray_context.environment import libraries
from ray_context.modes import standalone
from ray_context.runtime import connection
from ray_context.settings import Settings


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"cluster_mode": "Spark-Submit"}, "Run it with spark-submit"),
        ({"cluster_mode": "standalone", "master": "yarn"}, "not the address of a standalone"),
        ({"cluster_mode": "standalone", "master": "spark://no-port"}, "not the address of"),
        ({"cluster_mode": "standalone", "start_timeout": 0}, "start_timeout must be"),
        ({"cluster_mode": "standalone", "jars": 3}, "jars must be text"),
        ({"cluster_mode": "locla"}, 'unknown.*"local"'),
        ({"cluster_mode": "local", "runtime": "ray"}, "takes no cluster_mode"),
        ({"runtime": "dask"}, '"spark" or "ray"'),
        ({"num_node": 8}, r"no argument num_node=\. Did you mean num_nodes=\?"),
        ({"runtime": "ray", "num_node": 8}, "Did you mean num_nodes="),
        ({"runtime": "ray", "name_space": "n"}, "Did you mean namespace="),
        ({"zzz": 1}, r"no argument zzz=\. Leave it out"),
        ({"address": "127.0.0.1:1"}, 'address= goes to ray.init, which needs runtime="ray"'),
        (
            {"conf": {"spark.executor.extraJavaOptions": "-Da=1 -Dssl.keyStorePassword=x"}},
            r"sets -Dssl.keyStorePassword, and .* @/path",
        ),
        ({"cores": 0}, "cores must be"),
        ({"memory": "lots"}, "memory must be"),
        ({"object_store_memory": "1x"}, "object_store_memory must be"),
        ({"conf": "a=b"}, "conf must be a dict"),
        ({"spark_log_level": "loud"}, "spark_log_level must be"),
        ({"extra_python_lib": "absent.py"}, "absent.py, which does not exist"),
        ({"runtime": "ray", "address": "ray://127.0.0.1:10001"}, "Ray Client"),
        ({"runtime": "ray", "address": "no-port"}, "No Ray cluster was found"),
    ],
)
def test_a_wrong_argument_is_refused_and_leaves_no_context(arguments, message):
    with pytest.raises(ContextError, match=message):
        init_orca_context(**arguments)
    with pytest.raises(ContextError, match="No context is active"):
        OrcaRayContext.get()


def test_the_arguments_of_ray_init_go_to_it_only_under_its_runtime(monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "127.0.0.1:1")
    given = {"conf": {"spark.ui.enabled": False}, "redis_port": 1}
    of_ray = {"namespace": "n", "_temp_dir": "/tmp/t"}
    on_ray = Settings.parse("ray", 2, None, given | of_ray)
    on_spark = Settings.parse("spark", 2, None, given)
    assert (on_ray.ray.options, on_ray.ray.address) == (of_ray, "127.0.0.1:1")
    assert (on_spark.ray.options, on_spark.ray.address) == ({}, None)
    assert on_spark.spark.conf == {"spark.ui.enabled": "false"}


def test_every_keyword_of_bigdl_orca_is_accepted_and_none_reaches_ray_init():
    texts = (
        *("python_location", "hadoop_conf", "penv_archive", "additional_archive", "jars", "master"),
        *("hadoop_user_name", "spark_yarn_archive", "container_image", "redis_password"),
    )
    flags = ("redirect_spark_log", "enable_numa_binding", "include_webui", "verbose")
    sizes = ("memory", "driver_memory", "extra_executor_memory_for_ray", "object_store_memory")
    given = {
        **dict.fromkeys(texts, "text"),
        **dict.fromkeys((*flags, "init_executor_gateway"), True),
        **dict.fromkeys(sizes, "1g"),
        **dict.fromkeys(("driver_cores", "num_ray_nodes", "ray_node_cpu_cores", "redis_port"), 1),
        **{name: {} for name in ("conf", "env", "extra_params", "system_config")},
        "spark_log_level": "INFO",
        "extra_python_lib": __file__,
    }
    for runtime in ("spark", "ray"):
        assert Settings.parse(runtime, 2, None, given).ray.options == {}


@pytest.mark.parametrize("make", [OrcaRayContext, RayOnSparkContext])
def test_a_context_made_directly_refuses_what_it_would_drop(make):
    with pytest.raises(ContextError, match="Did you mean object_store_memory="):
        make(object_store_mem="1g")
    with pytest.raises(ContextError, match=r"Call its init\(\)"):
        make(init_ray_on_spark=True)


@pytest.mark.parametrize(
    "option",
    [
        *("-Dfs.azure.account.key.a.dfs.core.windows.net=hunter2", "-Dfs.s3a.secret.key=hunter2"),
        *("-Ddb.passwd=hunter2", "-Dapi.key=hunter2", "-Ddb.password.prod=hunter2"),
        *("-Djdbc.url=jdbc:x://u:hunter2@h", "-Djdbc.url=jdbc:x://h?user=u&password=hunter2"),
    ],
)
def test_a_secret_in_a_java_option_is_refused_and_not_shown(option):
    conf = {"spark.driver.extraJavaOptions": f"-Da=1 {option} -Db.file=/p"}
    with pytest.raises(ContextError, match=f"sets {option.partition('=')[0]}, ") as raised:
        Settings.parse("spark", 2, None, {"conf": conf})
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize(
    "options",
    [
        "-Djmxremote.password.file=p -Dtoken.ttl=5 @/secrets",
        "-Dtoken.file=/p -Dapi.key.path=p -Djavax.net.ssl.keyStore=/p -Ddb.password.prod=/p",
        "-Dpartition.key=id -Dtokenizer=bpe -Dsecret.name=db -Dpassword.required=true",
        "-Dfs.azure.account.keyprovider.a.dfs.core.windows.net=com.example.Keys",
        "-Da=abfss://container@account/p -Db=hdfs://host:8020/a@b -Dc=http://h:80 -Dd=a@b",
    ],
)
def test_a_java_option_that_holds_no_secret_is_accepted(options):
    conf = {"spark.driver.extraJavaOptions": options}
    assert Settings.parse("spark", 2, None, {"conf": conf}).spark.conf == conf


def test_sizes_are_known_before_ray_starts():
    try:
        context = OrcaRayContext(runtime="ray", cores=6)
        assert (context.num_ray_nodes, context.ray_node_cpu_cores) == (1, 6)
        assert context.worker_shape(4).cores == 1
        assert not context.initialized
    finally:
        stop_orca_context()


def test_a_server_that_is_not_ray_is_refused(monkeypatch):
    monkeypatch.setattr(connection, "_CONNECT_SECONDS", 0.4)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        with pytest.raises(ContextError, match=r"No Ray cluster answered.*timed out"):
            init_orca_context(runtime="ray", address=address)


def test_an_unreachable_master_is_refused_before_spark_starts(monkeypatch):
    monkeypatch.setattr(standalone, "_CONNECT_SECONDS", 0.4)
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        master = f"spark://127.0.0.1:{unused.getsockname()[1]}"
        with pytest.raises(ContextError, match=f"No Spark master answered at {master}.*Pass the"):
            init_orca_context("standalone", master=master)


def test_spark_connect_is_refused(monkeypatch):
    remote = type("DataFrame", (), {"__module__": "pyspark.sql.connect.dataframe"})()
    with pytest.raises(ContextError, match="Spark Connect is not supported"):
        spark_to_blocks(remote, ["id"], None)
    monkeypatch.setenv("SPARK_REMOTE", "local")
    with pytest.raises(ContextError, match="Spark Connect is not supported"):
        init_orca_context(cluster_mode="local")


@pytest.mark.parametrize(
    ("name", "default", "good", "bad"),
    [
        ("log_output", False, True, "yes"),
        ("pandas_read_backend", "spark", "pandas", "dask"),
        ("serialize_data_creator", False, True, 1),
        ("train_data_store", "DRAM", "DISK_4", "DISK_"),
        ("barrier_mode", True, False, None),
        ("_eager_mode", True, False, 0),
        ("_shard_size", None, 100, 0),
    ],
)
def test_settings_are_checked(name, default, good, bad):
    assert getattr(OrcaContext, name) == default
    try:
        setattr(OrcaContext, name, good)
        with pytest.raises(ContextError, match=f"OrcaContext.{name} must be"):
            setattr(OrcaContext, name, bad)
        assert getattr(OrcaContext, name) == good
    finally:
        setattr(OrcaContext, name, default)


def test_libraries_are_laid_out_for_import(tmp_path):
    for name in ("one.py", "pkg/__init__.py", "pkg/__pycache__/x.pyc", "src/two.py"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    paths = libraries.parse([tmp_path / "one.py", tmp_path / "pkg", tmp_path / "src"])
    with zipfile.ZipFile(libraries.archive(paths, tmp_path)) as archive:
        assert sorted(archive.namelist()) == ["one.py", "pkg/", "pkg/__init__.py", "two.py"]


def python(script, folder):
    env = {**os.environ, "PYTHONPATH": str(Path(orca.__file__).parents[1])}
    command = [sys.executable, script]
    return subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, timeout=60)


def test_importing_and_stopping_load_nothing_heavy(tmp_path):
    (tmp_path / "job.py").write_text(
        "import sys, orca\norca.stop_orca_context()\n"
        "print({'pyspark', 'ray', 'torch', 'tensorflow'} & set(sys.modules))"
    )
    assert python("job.py", tmp_path).stdout == "set()\n"


@pytest.mark.parametrize("name", ["learn.py", "ray_context.py"])
def test_a_users_module_that_hides_ours_is_named(tmp_path, name):
    (tmp_path / name).write_text("import orca")
    assert f"{name} hides the package" in python(name, tmp_path).stderr
