"""The step counts, at an effort of 1, and the learning rates of the quick detector's three kinds of training."""

import math

WARM_START_LEARNING_RATE_SCALE = 0.5  # at 100 steps; it grows with the square root of the step count
UPDATE_STEP_COUNT = 16  # for one added example
UPDATE_STEPS_PER_EXAMPLE = 7  # for each further one
FULL_RATE_EXAMPLE_COUNT = 6  # beyond it, an update's learning rate falls with the square root of the example count
MIN_UPDATE_LEARNING_RATE_SCALE = 0.2


def compute_from_scratch_steps(example_count: int) -> int:
    return round(150 * example_count**0.5)


def compute_warm_start_steps(trained_count: int, new_count: int) -> int:
    """Return the step count for adding `new_count` examples to a model of `trained_count` examples.

    Examples that arrive in large batches get in total at least the steps of training from scratch.
    """
    additional_steps = compute_from_scratch_steps(trained_count + new_count) - compute_from_scratch_steps(trained_count)
    return max(35 + 5 * new_count, additional_steps)


def compute_warm_start_rate_scale(step_count: int) -> float:
    """Return the factor on the learning rate of training from scratch."""
    return min(1.0, WARM_START_LEARNING_RATE_SCALE * math.sqrt(step_count / 100))


def compute_update_steps(trained_count: int, total_count: int) -> int:
    """Return the step count for updating a model of `trained_count` examples to `total_count`."""
    return UPDATE_STEP_COUNT + UPDATE_STEPS_PER_EXAMPLE * max(0, total_count - trained_count - 1)


def compute_update_rate_scale(trained_count: int) -> float:
    """Return the factor on the learning rate for updating a model of `trained_count` examples."""
    scale = math.sqrt(FULL_RATE_EXAMPLE_COUNT / max(trained_count, FULL_RATE_EXAMPLE_COUNT))
    return max(scale, MIN_UPDATE_LEARNING_RATE_SCALE)
