import numpy as np

from boxloop_model.detectors.full.input_size import SizeConstraint, choose_input_size


def test_input_size_is_a_positive_multiple_for_any_aspect_ratio():
    rng = np.random.default_rng(0)
    for _ in range(300):
        step_px = int(rng.choice([32, 56, 64, 224]))
        constraint = SizeConstraint(step_px, is_square=rng.random() < 0.3)
        side_px = int(rng.integers(96, 2000))
        width, height = choose_input_size([tuple(rng.integers(1, 5000, 2))], side_px, constraint)
        assert width > 0 and height > 0
        assert width % step_px == height % step_px == 0
        assert width == height or not constraint.is_square
        assert (width - step_px) * (height - step_px) <= side_px**2 <= (width + step_px) * (height + step_px)
