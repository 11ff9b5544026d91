import numpy as np
import pytest

from boxloop_model.analysis.learning_curve import CurvePoint, extrapolate_learning_curve


@pytest.mark.parametrize("task_counts", [[], [10, 20], [5, 10, 20], [100, 110, 120, 130, 140, 160]])
def test_short_curve_is_not_extrapolated(task_counts):
    assert extrapolate_learning_curve([CurvePoint(count, count**0.5) for count in task_counts]) is None


def test_interval_covers_the_actual_gain_of_most_noisy_curves():
    rng = np.random.default_rng(0)
    covered_count = 0
    for _ in range(60):
        amplitude = rng.uniform(20, 120)
        exponent = rng.uniform(0.2, 0.9)
        aps = {count: 60 - amplitude * count**-exponent + rng.normal(0, 1) for count in (10, 20, 40, 80, 180)}
        gain = extrapolate_learning_curve([CurvePoint(count, ap) for count, ap in aps.items() if count <= 80])
        covered_count += gain.low <= aps[180] - aps[80] <= gain.high
    assert 40 <= covered_count <= 57


def test_flat_curve_gives_less_gain_than_a_rising_one():
    task_counts = (20, 40, 80, 160)
    flat_gain = extrapolate_learning_curve([CurvePoint(count, 30.0) for count in task_counts])
    rising_gain = extrapolate_learning_curve([CurvePoint(count, 30 + 8 * np.log(count)) for count in task_counts])
    assert flat_gain.high < 2.5 < rising_gain.likely


def test_flat_curve_on_changing_images_still_predicts_a_gain():
    curve = [CurvePoint(count, 20, 2) for count in (15, 30, 60)]
    fixed_gain = extrapolate_learning_curve(curve)
    changing_gain = extrapolate_learning_curve(curve, same_images=False)
    assert changing_gain.likely > fixed_gain.likely
    assert changing_gain.high > 4
