"""Makes the old import paths work, with an import hook that creates their modules on demand."""

import importlib
import pkgutil
import sys
from collections.abc import Callable, Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_SPARK, _TORCH, _KERAS = (f"orca._ported.{name}" for name in ("spark", "torch", "keras"))
_CALLBACKS = "orca.learn.pytorch.callbacks"

# The old modules that have no file. Each maps its names to the modules that now define them.
MODULES: dict[str, dict[str, str]] = {
    "orca.data.utils": {"spark_df_to_pd_sparkxshards": _SPARK},
    "orca.dllib": {},
    "orca.dllib.nncontext": {"init_nncontext": _SPARK, "init_spark_on_local": _SPARK},
    "orca.dllib.utils": {},
    "orca.dllib.utils.file_utils": {"is_local_path": _SPARK},
    "orca.learn.utils": {"process_stats": _SPARK},
    "orca.learn.pytorch.utils": {"process_stats": _SPARK},
    "orca.learn.pytorch.pytorch_ray_estimator": {"PyTorchRayEstimator": _TORCH},
    "orca.learn.pytorch.training_operator": {"TrainingOperator": "orca.learn.pytorch"},
    f"{_CALLBACKS}.base": {"Callback": _CALLBACKS},
    f"{_CALLBACKS}.maincallback": {"MainCallback": _CALLBACKS},
}
# The old names in modules that do have a file. Those get their `__getattr__` from `old_names`.
NAMES: dict[str, dict[str, str]] = {
    "orca": MODULES["orca.dllib.nncontext"],
    "orca.ray": {"RayOnSparkContext": _SPARK},
    "orca.learn.pytorch": {"PyTorchRayEstimator": _TORCH},
    "orca.learn.pytorch.estimator": {"PyTorchRayEstimator": _TORCH},
    "orca.learn.tf2": {"TensorFlow2Estimator": _KERAS},
    "orca.learn.tf2.estimator": {"TensorFlow2Estimator": _KERAS},
}
# The private modules by which the pickles of earlier releases name things that have since moved.
# They exist only so that those files open. A name that has changed is given as "module:name".
_LOOP_API = (
    *("get_checkpoint", "get_dataset_shard", "get_device", "local_rank"),
    *("prepare_model", "report", "world_rank", "world_size"),
)
STORED_MODULES: dict[str, dict[str, str]] = {
    "learn.own_loop.contents": {
        "Contents": "learn.own_loop.checkpoint:CheckpointData",
        "Value": "learn.own_loop.checkpoint:EncodedValue",
    },
    "learn.pytorch.operator": {"TrainingOperator": "orca.learn.pytorch"},
    "orca.data.blocks": {"Blocks": "orca.data"},
    "orca.data.inputs": {"to_blocks": "orca.data"},
    "orca.data.ray_datasets": {"spark_df_to_ray_dataset": "orca.data"},
    "orca.train._inside": dict.fromkeys(_LOOP_API, "orca.train"),
    "orca.train._record": dict.fromkeys(("Report", "Result"), "orca.train"),
    "orca.train._shard": {"DatasetShard": "orca.train"},
    "ray_context.horovod_runner": {"HorovodRayRunner": "orca.learn.horovod"},
}
# The old modules that raise LeftOutError, with the feature that each belongs to.
LEFT_OUT = {
    "orca.automl.xgboost": "AutoXGBoost",
    "orca.learn.bigdl": 'The JVM backend "bigdl"',
    "orca.learn.mxnet": "MXNet",
    "orca.learn.openvino": "OpenVINO",
    "orca.learn.optimizers": 'The JVM backend "bigdl"',
    "orca.learn.pytorch.experimental": "MMCV",
    "orca.learn.tf": "TensorFlow 1",
    "orca.learn.trigger": 'The JVM backend "bigdl"',
    "orca.tfpark": "TensorFlow 1",
}


def old_names(module: str) -> Callable[[str], Any]:
    """Returns a module-level `__getattr__` that imports the module's old names on first use."""

    def find(name: str) -> Any:
        if name not in NAMES[module]:
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        return getattr(importlib.import_module(NAMES[module][name]), name)

    return find


class _OldPathImporter(MetaPathFinder, Loader):
    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        is_old = fullname in MODULES or fullname in STORED_MODULES or fullname in LEFT_OUT
        return ModuleSpec(fullname, self, is_package=True) if is_old else None

    def exec_module(self, module: ModuleType) -> None:
        if module.__name__ in LEFT_OUT:
            importlib.import_module("orca._ported.left_out").refuse(LEFT_OUT[module.__name__])
        names = (MODULES | STORED_MODULES)[module.__name__]
        values = {
            name: pkgutil.resolve_name(path if ":" in path else f"{path}:{name}")
            for name, path in names.items()
        }
        vars(module).update(values, __all__=list(values))


sys.meta_path.append(_OldPathImporter())
