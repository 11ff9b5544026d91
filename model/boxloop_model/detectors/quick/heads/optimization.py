"""The learning rate schedule and the training loop that the heads share."""

from collections.abc import Callable

import torch
from torch import Tensor, nn


def compute_schedule_factor(
    step: int, step_count: int, warmup_steps: float, decay_slope: float = 1.0, final_factor: float = 0.0
) -> float:
    """Return the fraction of the peak learning rate for `step`: a linear warm-up, then a linear decay.

    The decay reaches `final_factor` at `step_count`. A `decay_slope` above 1 starts it later, after a plateau at 1.
    """
    warmup_factor = (step + 1) / warmup_steps
    decay_factor = decay_slope * (1 - step / step_count) + final_factor
    return min(warmup_factor, 1, decay_factor)


def train_with_adamw(
    module: nn.Module,
    compute_loss: Callable[[int], Tensor],
    step_count: int,
    *,
    learning_rate: float,
    warmup_steps: int,
    weight_decay: float,
) -> None:
    """Train `module` and leave it in evaluation mode. `compute_loss` gets the step index and draws its own batch."""
    optimizer = torch.optim.AdamW(module.parameters(), weight_decay=weight_decay, fused=True)
    module.train()
    for step in range(step_count):
        optimizer.param_groups[0]["lr"] = learning_rate * compute_schedule_factor(step, step_count, warmup_steps)
        compute_loss(step).backward()
        optimizer.step()
        optimizer.zero_grad()
    module.eval()
