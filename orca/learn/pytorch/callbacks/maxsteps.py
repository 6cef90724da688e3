"""A callback that ends a fit after a number of steps."""

from learn.pytorch.runner_view import RunnerView
from orca._ported.torch_callbacks import Callback
from orca.learn import _arguments as arguments

__all__ = ["MaxstepsCallback"]


class MaxstepsCallback(Callback):
    """Ends `fit` after `max_step` steps of that call, unless its epochs end first."""

    def __init__(self, max_step: int) -> None:
        self.max_step = arguments.count("max_step", max_step)
        self._last_step = 0

    def before_run(self, runner: RunnerView) -> None:
        self._last_step = runner.global_step + self.max_step

    def after_train_iter(self, runner: RunnerView) -> None:
        if runner.global_step >= self._last_step:
            runner.stop = True
