"""The arguments of `fit`, `evaluate` and `predict` that the driver passes on to the workers."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Options:
    """The Keras arguments of one call. They mean what they mean in `keras.Model.fit`."""

    callbacks: tuple[Any, ...] = ()
    verbose: int = 0
    epochs: range = range(1)  # from `initial_epoch` to `epochs`, as the callbacks number them
    steps: int | None = None  # `steps_per_epoch` in a fit, and `num_steps` in an evaluation
    validation_steps: int | None = None
    validation_freq: int | Collection[int] = 1
    class_weight: Mapping[int, float] | None = None
    data_config: Any = None  # reaches a data creator as config["data_config"]
    search_metric: str | None = None  # the name of a result that a search needs from each epoch

    def validates_after(self, epoch: int) -> bool:
        """Returns whether `validation_freq` asks for validation after this epoch, from 0."""
        every = self.validation_freq
        return (epoch + 1) % every == 0 if isinstance(every, int) else epoch + 1 in every
