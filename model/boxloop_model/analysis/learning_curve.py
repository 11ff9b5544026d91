"""Extrapolates the learning curve, to estimate how much AP more labeled tasks will add."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from boxloop_model.data.boxes import Array

MIN_POINT_COUNT = 3
MIN_LABELED_TASK_COUNT = 30
MIN_SPAN_RATIO = 2.0
"""The last point must have this many times the labeled tasks of the first."""
MIN_SPACING_RATIO = 1.25
"""Closer models share most of their training and test images, so only one of them counts."""

RETRAINING_STD_AP = 1.0
"""The standard deviation of a model's AP around the curve."""
DRIFT_STD_AP = 5.0
"""The same between scores on recent images, which get harder as the query strategy selects novel ones."""
# The Gaussian prior on the gain per doubling of the labeled tasks.
PRIOR_GAIN_AP = 3.0
PRIOR_GAIN_STD_AP = 2.5

EXPONENTS = np.linspace(0.05, 1.2, 24)
SAMPLES_PER_EXPONENT = 200
GAIN_QUANTILES = (0.1, 0.5, 0.9)


class CurvePoint(NamedTuple):
    labeled_task_count: int
    ap: float
    standard_error: float = 0.0


class ExpectedGain(NamedTuple):
    """The median gain in AP, with its 80 % prediction interval."""

    low: float
    likely: float
    high: float


class _PowerLawFit(NamedTuple):
    """The posterior of b in AP = a + b × (1 − size^−exponent) for one exponent, where the last size is 1."""

    slope: float
    slope_std: float
    log_likelihood: float


def extrapolate_learning_curve(
    curve: Sequence[CurvePoint], additional_task_count: int = 100, same_images: bool = True
) -> ExpectedGain | None:
    """Return the gain from `additional_task_count` more labeled tasks, or None if `curve` is too short.

    The curve is modeled as a power law. Gains are sampled for each exponent, and weighted by how well it fits.
    `same_images` states whether all points were measured on the same images.
    """
    points = _select_spaced_points(curve)
    if len(points) < MIN_POINT_COUNT:
        return None
    task_counts, aps, standard_errors = np.array(points).T
    latest_task_count = task_counts[0]
    if latest_task_count < max(MIN_LABELED_TASK_COUNT, MIN_SPAN_RATIO * task_counts[-1]):
        return None
    relative_sizes = task_counts / latest_task_count
    measurement_stds = np.hypot(standard_errors, 0 if same_images else DRIFT_STD_AP)
    stds = np.hypot(measurement_stds, RETRAINING_STD_AP * relative_sizes**-0.25)

    rng = np.random.default_rng(0)
    future_size = 1 + additional_task_count / latest_task_count
    curve_gains = []
    log_likelihoods = []
    for exponent in EXPONENTS:
        fit = _fit_power_law(relative_sizes, aps, stds, exponent)
        slopes = rng.normal(fit.slope, fit.slope_std, SAMPLES_PER_EXPONENT)
        curve_gains.append(slopes.clip(0) * (1 - future_size**-exponent))
        log_likelihoods.append(fit.log_likelihood)
    # The present and the future model both deviate from the curve.
    retraining_noise = rng.normal(0, RETRAINING_STD_AP * 2**0.5, SAMPLES_PER_EXPONENT * len(EXPONENTS))
    gains = np.concatenate(curve_gains) + retraining_noise
    weights = np.exp(np.repeat(log_likelihoods, SAMPLES_PER_EXPONENT) - max(log_likelihoods))
    quantiles = np.quantile(gains, GAIN_QUANTILES, weights=weights, method="inverted_cdf")
    max_gain = 100 - aps[0]
    return ExpectedGain(*(round(min(float(gain), max_gain), 1) for gain in quantiles))


def _select_spaced_points(curve: Sequence[CurvePoint]) -> list[CurvePoint]:
    """Return points that are at least MIN_SPACING_RATIO apart, by descending labeled task count."""
    points: list[CurvePoint] = []
    for point in sorted(curve, reverse=True):
        is_spaced = not points or point.labeled_task_count * MIN_SPACING_RATIO <= points[-1].labeled_task_count
        if point.labeled_task_count > 0 and is_spaced:
            points.append(point)
    return points


def _fit_power_law(relative_sizes: Array, aps: Array, stds: Array, exponent: float) -> _PowerLawFit:
    """Fit by weighted least squares. The arrays have the shape (points,).

    The prior on the gain is one more observation, so that a noisy curve is not mistaken for a flat one.
    """
    design = np.column_stack([np.ones(len(aps)), 1 - relative_sizes**-exponent]) / stds[:, None]
    design = np.vstack([design, [0, (1 - 2**-exponent) / PRIOR_GAIN_STD_AP]])
    targets = np.append(aps / stds, PRIOR_GAIN_AP / PRIOR_GAIN_STD_AP)
    covariance = np.linalg.inv(design.T @ design)
    coefficients = covariance @ design.T @ targets
    residuals = design @ coefficients - targets
    return _PowerLawFit(coefficients[1], np.sqrt(covariance[1, 1]), -np.square(residuals).sum() / 2)
