"""BigDL Orca's old helpers work, and the features that were left out say so."""

import importlib

import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score

from orca.errors import ArgumentError


@pytest.mark.parametrize(
    ("path", "feature"),
    [
        ("orca.learn.bigdl", "JVM"),
        ("orca.learn.tf.estimator", "TensorFlow 1"),
        ("orca.learn.mxnet", "MXNet"),
        ("orca.learn.openvino.estimator", "OpenVINO"),
    ],
)
def test_importing_a_left_out_module_says_so(path, feature):
    with pytest.raises(ImportError, match=f"{feature}.* is left out of orca"):
        importlib.import_module(path)


def test_calling_a_left_out_feature_says_so():
    from orca.learn import pytorch, tf2

    with pytest.raises(ArgumentError, match="MMCV is left out"):
        pytorch.Estimator.from_mmcv(mmcv_runner_creator=None)
    with pytest.raises(ArgumentError, match="JVM backend"):
        tf2.Estimator.from_keras(backend="bigdl")


def test_is_local_path_knows_the_schemes():
    from orca.dllib.utils.file_utils import is_local_path

    paths = ["a/b", "file:///a", "hdfs://host/a", "s3://bucket/a"]
    assert list(map(is_local_path, paths)) == [True, True, False, False]


def test_accumulators_add_up_batches():
    from orca.learn import metrics
    from orca.learn.pytorch import pytorch_metrics

    scores, labels = torch.tensor([0.1, 0.8, 0.6, 0.3, 0.9]), torch.tensor([0, 1, 0, 1, 1])
    expected = {
        pytorch_metrics.Accuracy(): 3 / 5,
        pytorch_metrics.AUROC(): roc_auc_score(labels, scores),
        metrics.MAE().get_pytorch_metric(): np.abs(scores.numpy() - labels.numpy()).mean(),
    }
    for accumulator, value in expected.items():
        for rows in (slice(0, 1), slice(1, 5)):
            accumulator(scores[rows], labels[rows])
            accumulator.compute()
        assert accumulator.compute().item() == pytest.approx(value)
