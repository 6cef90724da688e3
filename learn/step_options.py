"""How gradients are computed and applied, in words that every framework shares."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class StepOptions:
    precision: str = "fp32"  # or "bf16" or "fp16"
    # A worker's share of a step is run in so many parts. The feed's batches are that much larger.
    accumulate_steps: int = 1
    clip_grad_norm: float | None = None
    sync_batch_norm: bool = True
