"""The report of `boxloop evaluate`, on predictions whose errors are known."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageColor

from boxloop_model.data.boxes import Boxes
from boxloop_model.data.dataset import Dataset, Label, LabeledImage
from boxloop_model.evaluation import error_images
from boxloop_model.evaluation.comparison import Evaluator
from boxloop_model.evaluation.detection_errors import match_detections
from boxloop_model.evaluation.report import Evaluation, ModelOutput
from boxloop_model.evaluation.report_plots import write_plots
from support.fake_model import LABELS, NoisyModel, create_example
from support.images import create_boxes, to_lazy_image

CAT = "cat"
DOG = "$\\dog{$"  # invalid as Matplotlib's math text
IMAGE = to_lazy_image(Image.new("RGB", (800, 400)))
BOXES_PX = [(50 + 150 * index, 100, 150 + 150 * index, 200) for index in range(5)]


@pytest.fixture
def evaluation():
    """The first image is right. The second has a right box, a wrong class, two missed boxes and a false box."""
    examples = [
        LabeledImage(IMAGE, Boxes.from_classes(BOXES_PX[:1], [2], 3), name="right.png"),
        LabeledImage(IMAGE, Boxes.from_classes(BOXES_PX[:4], [2, 2, 1, 0], 3), name="../wrong.png"),
    ]
    predictions = [
        create_boxes([*BOXES_PX[0], 0.9, 0]),
        create_boxes([*BOXES_PX[0], 0.9, 0], [*BOXES_PX[1], 0, 0.8], [*BOXES_PX[2], 0, 0.4], [*BOXES_PX[4], 0.35, 0]),
    ]
    dataset = Dataset([Label("bird"), Label(DOG), Label(CAT)], examples)
    return Evaluation.align_classes(dataset, ModelOutput([Label(CAT), Label(DOG)], np.array([0.3, 0.5]), predictions))


def test_each_kind_of_error_is_counted_by_class_name(evaluation):
    report = evaluation.create_report()
    assert report.confusion_matrix.classes == [CAT, DOG, "bird"]
    assert report.confusion_matrix.counts == [[2, 1, 0, 0], [0, 0, 0, 1], [0, 0, 0, 1], [1, 0, 0, 0]]
    assert (report.images, report.boxes, report.precision, report.recall) == (2, 5, 50, 40)
    rows = [(entry.ap50, entry.threshold, entry.precision, entry.recall) for entry in report.by_class.values()]
    assert rows == [(66.34, 0.3, 66.67, 66.67), (50, 0.5, 0, 0), (0, None, None, 0)]
    assert report.ap == pytest.approx((66.34 + 50) / 3, abs=0.01)
    assert [entry.error is None for entry in report.by_class.values()] == [False, True, True]


def test_the_scores_equal_those_that_promotion_uses():
    examples = [create_example(seed) for seed in range(20)]
    model = NoisyModel(0.7)
    output = ModelOutput(LABELS, np.full(3, 0.3), [model.predict(example.image) for example in examples])
    report = Evaluation.align_classes(Dataset(LABELS, examples), output).create_report()
    expected = Evaluator(examples).evaluate(model)
    assert (report.ap, report.error) == pytest.approx((expected.scores.ap, expected.standard_error), abs=0.01)
    assert [entry.error for entry in report.by_class.values()] == pytest.approx(
        expected.standard_errors_by_class, abs=0.01
    )
    assert np.sum(report.confusion_matrix.counts[:-1]) == report.boxes


def test_a_box_of_the_right_class_is_matched_before_a_more_confident_one():
    detections = create_boxes([0, 0, 10, 10, 0, 0.9], [0, 0, 10, 7, 0.5, 0])
    errors = match_detections(create_boxes([0, 0, 10, 10, 1, 0]), detections)
    assert errors.is_correct.tolist() == [False, True]
    assert errors.error_count == 1


def test_the_worst_image_shows_each_error_in_its_color(evaluation):
    assert error_images.write_worst_images(evaluation, Path("worst")) == 1
    colors = [error_images.CORRECT_COLOR, error_images.WRONG_CLASS_COLOR, *[error_images.MISSED_COLOR] * 2]
    palette = sorted({*colors, error_images.FALSE_COLOR})
    with Image.open("worst/01-wrong.jpg") as image:
        pixels = np.array([image.getpixel((left, 150)) for left, *_ in BOXES_PX])
    distances = np.linalg.norm(pixels[:, None] - np.array(list(map(ImageColor.getrgb, palette))), axis=2)
    assert [palette[index] for index in distances.argmin(axis=1)] == [*colors, error_images.FALSE_COLOR]


def test_plots_show_any_class_name(evaluation):
    write_plots(evaluation, evaluation.create_report(), Path())
    assert sorted(map(str, Path().glob("*.png"))) == ["ap.png", "confusion-matrix.png", "precision-recall.png"]
