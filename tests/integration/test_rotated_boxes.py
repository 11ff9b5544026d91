"""A box project gets rotated pre-annotations once its annotators rotate boxes."""

import numpy as np
import pytest
from PIL import Image, ImageDraw

from boxloop.cli.demo.project import create_label_config
from boxloop_model.data.boxes import create_rotation_matrix
from boxloop_model.data.outlines import get_corners
from support.images import encode_image
from support.label_studio import LabelStudioProject

IMAGE_SIZE = (640, 480)
BAR_SIZE_PX = (150, 50)
ROTATION_DEGREES = 30


def draw_bars(seed):
    """Return a PNG of three rotated bars, and their results."""
    image = Image.new("RGB", IMAGE_SIZE, "lightgrey")
    pivots_px = np.array([[60, 40], [380, 80], [220, 280]]) + np.random.default_rng(seed).uniform(0, 50, (3, 2))
    results = []
    for index, (x, y) in enumerate(pivots_px.tolist()):
        rotation = create_rotation_matrix(x, y, ROTATION_DEGREES)
        corners_px = get_corners([x, y, x + BAR_SIZE_PX[0], y + BAR_SIZE_PX[1]]) @ rotation[:, :2].T + rotation[:, 2]
        ImageDraw.Draw(image).polygon(corners_px.ravel().tolist(), "navy")
        xywh_percent = 100 * np.array([x, y, *BAR_SIZE_PX]) / np.tile(IMAGE_SIZE, 2)
        value = dict(zip(("x", "y", "width", "height"), xywh_percent.tolist(), strict=True))
        value |= {"rotation": ROTATION_DEGREES, "rectanglelabels": ["bar"]}
        results.append(
            {"id": f"r{index}", "from_name": "label", "to_name": "image", "type": "rectanglelabels", "value": value}
        )
    return encode_image(image), results


def test_rotated_annotations_give_rotated_preannotations(client, backend):
    backend.update_settings(min_labels=1)
    project = LabelStudioProject(client, create_label_config(["bar"]))
    content, results = draw_bars(0)
    project.submit_annotation(project.upload_image("0.png", content), results)
    project.upload_image("1.png", draw_bars(1)[0])
    backend.connect(project)
    assert backend.run_until_idle(project).last_error is None

    best = max(project.fetch_next_task()["predictions"][0]["result"], key=lambda result: result["score"])["value"]
    assert best["rotation"] == pytest.approx(ROTATION_DEGREES, abs=5)
    size_px = np.multiply([best["width"], best["height"]], IMAGE_SIZE) / 100
    assert size_px == pytest.approx(BAR_SIZE_PX, rel=0.25)
