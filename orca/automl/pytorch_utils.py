"""Keys that have a special meaning in the search space of a PyTorch model."""

__all__ = ["LR_NAME"]

# An optimizer that is given by name takes its learning rate from this key.
LR_NAME = "lr"
