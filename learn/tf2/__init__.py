"""Trains Keras 3 and tf_keras models inside a worker.

Start with `runner.py`, which the driver calls, and `loop.py`, which is the training loop.
"""

import os

# Turns off TensorFlow's C++ log, whose errors also reach the user as exceptions. TensorFlow reads
# the variable once, when it is imported.
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
