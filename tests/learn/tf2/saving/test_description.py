"""What `resume=True` compares of a Keras model depends only on the model."""

import numpy as np

from learn.state.snapshot import Snapshot
from learn.tf2.saving import checkpoint, description
from learn.tf2.saving.model_state import ModelState
from learn.tf2.saving.optimizers import OptimizerState
from orca.learn._recovery.digest import digest


def state_hash(weight, slot):
    optimizer = OptimizerState("SGD", [0], [np.float32([slot])], learning_rate=0.5)
    state = ModelState(weights=[np.float32([weight])], optimizers=[optimizer])
    return digest(description.state(Snapshot(seed=0, state=checkpoint.pack(state))))


def test_the_hash_of_trained_weights_stays_the_same_between_releases():
    """Checkpoints store this hash, so a run that began from trained weights needs it to resume."""
    assert state_hash(1, 2) == "a5888ba45ffe6025"
    assert len({state_hash(1, 2), state_hash(3, 2), state_hash(1, 3)}) == 3
