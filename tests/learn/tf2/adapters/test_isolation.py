"""Where a Keras model goes on a driver that can see a GPU. The GPU is only pretended."""

import pytest
import tensorflow as tf
from tensorflow.python.eager import context

from learn.tf2.adapters.isolation import KerasGlobals

GPU = tf.config.PhysicalDevice("/physical_device:GPU:0", "GPU")


@pytest.mark.parametrize(
    ("has_gpu", "device", "growing"), [(False, "CPU:0", {GPU: True}), (True, "", {})]
)
def test_a_runner_without_a_gpu_builds_on_the_cpu_and_reserves_no_gpu_memory(
    monkeypatch, has_gpu, device, growing
):
    told = {}
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda kind: [GPU])
    monkeypatch.setattr(tf.config.experimental, "set_memory_growth", told.__setitem__)
    with KerasGlobals(has_gpu=has_gpu).scope():
        assert context.context().device_name.rpartition("device:")[2] == device
    assert told == growing
    assert context.context().device_name == ""
