"""The base classes of callbacks for the training loop, and the callbacks that come with orca."""

from orca._ported.torch_callbacks import Callback, MainCallback
from orca.learn.pytorch.callbacks.early_stopping import EarlyStopping
from orca.learn.pytorch.callbacks.maxsteps import MaxstepsCallback
from orca.learn.pytorch.callbacks.mlflow import MLflowCallback
from orca.learn.pytorch.callbacks.model_checkpoint import ModelCheckpoint
from orca.learn.pytorch.callbacks.tensorboard import TensorBoardCallback
from orca.learn.pytorch.callbacks.tqdm import TqdmCallback
from orca.learn.pytorch.callbacks.wandb import WandbLoggerCallback

__all__ = [
    "Callback",
    "EarlyStopping",
    "MLflowCallback",
    "MainCallback",
    "MaxstepsCallback",
    "ModelCheckpoint",
    "TensorBoardCallback",
    "TqdmCallback",
    "WandbLoggerCallback",
]
