import numpy as np

from boxloop.cli.demo.samples import DEMO_STYLES, FIXED_CAMERA_STYLE, SHAPES, generate_sample_image


def test_most_demo_images_share_a_background_and_lack_a_class_that_the_others_have():
    samples = [generate_sample_image(seed, style) for seed, style in enumerate(DEMO_STYLES)]
    is_fixed = np.array([style == FIXED_CAMERA_STYLE for style in DEMO_STYLES])
    corner_colors = np.array([sample.image.getpixel((0, 0)) for sample in samples])
    has_triangle = np.array([SHAPES.index("triangle") in sample.boxes.classes for sample in samples])
    assert is_fixed.mean() > 0.5
    assert len(np.unique(corner_colors[is_fixed], axis=0)) == 1
    assert len(np.unique(corner_colors[~is_fixed], axis=0)) == (~is_fixed).sum()
    assert not has_triangle[is_fixed].any()
    assert has_triangle[~is_fixed].mean() > 0.5
