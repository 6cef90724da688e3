"""Building a runner neither depends on nor changes the global state of its process."""

import random

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.eager import context

from learn.tf2.adapters.isolation import KerasGlobals
from tests.learn.tf2.libraries import creator
from tests.learn.tf2.models import mlp
from tests.learn.tf2.workers import local_runner

# No GPU is needed, because the test makes TensorFlow report this one.
GPU = tf.config.PhysicalDevice("/physical_device:GPU:0", "GPU")


@pytest.mark.parametrize(
    ("has_gpu", "device", "growing"), [(False, "CPU:0", {GPU: True}), (True, "", {})]
)
def test_a_runner_without_a_gpu_builds_on_the_cpu_and_reserves_no_gpu_memory(
    monkeypatch, has_gpu, device, growing
):
    memory_growth = {}
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda kind: [GPU])
    monkeypatch.setattr(tf.config.experimental, "set_memory_growth", memory_growth.__setitem__)
    with KerasGlobals(has_gpu=has_gpu).scope():
        assert context.context().device_name.rpartition("device:")[2] == device
    assert memory_growth == growing
    assert context.context().device_name == ""


def test_building_leaves_the_driver_s_random_state_and_policy_alone(keras):
    def make(keras):
        keras.mixed_precision.set_global_policy("float64")
        return keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)])

    def draws(between):
        random.seed(1), np.random.seed(1), tf.random.set_seed(1)
        first = float(tf.random.uniform(()))
        between()
        return first, random.random(), np.random.rand(), float(tf.random.uniform(()))

    assert draws(lambda: local_runner(creator(make, keras))) == draws(lambda: None)
    assert keras.mixed_precision.global_policy().name == "float32"


def test_names_do_not_depend_on_what_the_process_built_before(keras):
    def make(keras):
        return mlp(keras, metrics=[keras.metrics.Precision()])

    keras.metrics.Precision()
    runners = [local_runner(creator(make, keras)) for _ in range(2)]
    configs = [runner.model.get_compile_config()["metrics"][0]["config"] for runner in runners]
    assert [config["name"] for config in configs] == ["precision", "precision"]
