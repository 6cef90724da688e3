from learn.plain import Codec
from learn.state.callback_state import CallbackState

CODEC = Codec()


class Stopper:
    def __init__(self, patience):
        self.patience, self.waited, self.phase = patience, 0, "idle"


def test_only_the_attributes_that_training_has_changed_are_restored():
    old, new = Stopper(3), Stopper(5)
    state = CallbackState({"only": old}, CODEC, list)
    old.phase = new.phase = "begun"
    state.record_hook("call")
    old.waited, old.phase = 2, "idle"
    CallbackState({"only": new}, CODEC, list).restore(state.capture())
    assert vars(new) == {"patience": 5, "waited": 2, "phase": "idle"}
