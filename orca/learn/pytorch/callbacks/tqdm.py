"""A callback that shows a progress bar for one call."""

from orca._ported.torch_callbacks import Callback

__all__ = ["TqdmCallback"]


class TqdmCallback(Callback):
    """Shows the bar that `use_tqdm=True` shows, on the driver."""
