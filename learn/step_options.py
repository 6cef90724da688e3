"""The options of a training step that are the same for every framework."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class StepOptions:
    """How gradients are computed and applied. The field names are part of a run's identity."""

    precision: str = "fp32"  # or "bf16" or "fp16"
    # The number of micro-batches in an optimizer step. The feed's batches hold all of them.
    accumulate_steps: int = 1
    clip_grad_norm: float | None = None
    sync_batch_norm: bool = True
