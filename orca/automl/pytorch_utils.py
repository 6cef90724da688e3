"""Names that a PyTorch search space may use."""

__all__ = ["LR_NAME"]

# The key under which an optimizer that is given by name finds its learning rate.
LR_NAME = "lr"
