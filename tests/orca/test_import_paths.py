"""Each public path can be the first import of an interpreter, and loads only what it needs."""

import importlib
import subprocess
import sys

import pytest

METRICS = (
    "Accuracy BinaryAccuracy CategoricalAccuracy SparseCategoricalAccuracy Top5Accuracy Precision "
    "Recall F1Score ROC PrecisionRecallCurve MSE MAE BinaryCrossEntropy CategoricalCrossEntropy "
    "SparseCategoricalCrossEntropy KLDivergence Poisson"
)
LIGHT = {
    "orca": "init_orca_context stop_orca_context OrcaContext",
    "orca.common": "init_orca_context stop_orca_context OrcaContext",
    "orca.errors": "ArgumentError",
    "orca.learn.metrics": f"Metric AUC {METRICS}",
    "orca.data": "XShards SparkXShards SharedValue read_images Blocks to_blocks",
    "orca.data.shard": "XShards SparkXShards SharedValue",
    "orca.data.pandas": "read_csv read_json read_parquet",
    "orca.data.transformer": "StringIndexer MinMaxScaler StandardScaler",
    "orca.data.tf.data": "Dataset",
    "orca.ml": "__all__",
    "orca.data.file": "put_local_file_to_remote get_remote_file_to_local get_remote_dir_to_local "
    "exists listdir makedirs open_text load_numpy",
}
CALLBACKS = "orca.learn.pytorch.callbacks"
HEAVY = {
    "orca": "init_spark_on_local init_nncontext",
    "orca.data": "spark_df_to_ray_dataset",
    "orca.data.utils": "spark_df_to_pd_sparkxshards",
    "orca.dllib.nncontext": "init_nncontext init_spark_on_local",
    "orca.dllib.utils.file_utils": "is_local_path",
    "orca.ray": "OrcaRayContext RayContext RayOnSparkContext",
    "orca.learn.horovod": "HorovodRayRunner",
    "orca.learn.utils": "process_stats",
    "orca.automl.auto_estimator": "AutoEstimator",
    "orca.automl.hp": "uniform quniform loguniform qloguniform randn qrandn randint qrandint "
    "choice choice_n sample_from grid_search",
    "orca.automl.pytorch_utils": "LR_NAME",
    "orca.train": "run report get_dataset_shard",
    "orca.learn.pytorch": "Estimator TrainingOperator PyTorchRayEstimator",
    "orca.learn.pytorch.estimator": "Estimator PyTorchRayEstimator",
    "orca.learn.pytorch.pytorch_ray_estimator": "PyTorchRayEstimator",
    "orca.learn.pytorch.training_operator": "TrainingOperator",
    "orca.learn.pytorch.pytorch_metrics": f"PytorchMetric AUROC {METRICS}",
    "orca.learn.pytorch.utils": "process_stats",
    CALLBACKS: "Callback MainCallback EarlyStopping ModelCheckpoint",
    f"{CALLBACKS}.base": "Callback",
    f"{CALLBACKS}.maincallback": "MainCallback",
    f"{CALLBACKS}.model_checkpoint": "ModelCheckpoint",
    f"{CALLBACKS}.tensorboard": "TensorBoardCallback",
    f"{CALLBACKS}.wandb": "WandbLoggerCallback",
    f"{CALLBACKS}.maxsteps": "MaxstepsCallback",
    f"{CALLBACKS}.tqdm": "TqdmCallback",
    f"{CALLBACKS}.mlflow": "MLflowCallback",
    "orca.ml.pytorch": "TorchEstimator TorchModel",
    "orca.ml.tf2": "KerasEstimator KerasModel",
    "orca.learn.tf2.callbacks": "MLflowCallback",
    "orca.learn.tf2": "Estimator TensorFlow2Estimator",
    "orca.learn.tf2.estimator": "Estimator TensorFlow2Estimator",
}


def loaded_by(imports):
    """Returns the large libraries that importing these names loads."""
    large = "{'pyspark', 'ray', 'torch', 'tensorflow'}"
    lines = [f"from {path} import {', '.join(names.split())}" for path, names in imports.items()]
    code = "; ".join(["import sys", *lines])
    command = [sys.executable, "-c", f"{code}; print(*{large} & sys.modules.keys())"]
    run = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert not run.returncode, run.stderr
    return set(run.stdout.split())


def test_the_light_paths_together_load_no_large_library():
    assert not loaded_by(LIGHT)


@pytest.mark.slow
@pytest.mark.parametrize("path", LIGHT)
def test_a_light_path_can_be_imported_first(path):
    assert not loaded_by({path: LIGHT[path]})


@pytest.mark.slow
@pytest.mark.parametrize("path", HEAVY)
def test_a_heavy_path_loads_no_framework_but_its_own(path):
    is_torch = ".learn.pytorch" in path or path == "orca.ml.pytorch"
    own = {"torch"} if is_torch else {"tensorflow"} if ".tf2" in path else set()
    assert loaded_by({path: HEAVY[path]}) - {"pyspark", "ray"} == own


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "own"), [("TorchEstimator", "torch"), ("KerasModel", "tensorflow")]
)
def test_a_stage_loads_no_framework_but_its_own(name, own):
    assert loaded_by({"orca.ml": name}) - {"pyspark", "ray"} == {own}


def test_every_public_name_exists():
    for path, names in HEAVY.items():
        module = importlib.import_module(path)
        assert [name for name in names.split() if not hasattr(module, name)] == [], path
    with pytest.raises(ImportError, match="cannot import name 'nothing'"):
        from orca import nothing  # noqa: F401
