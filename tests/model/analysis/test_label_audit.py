import numpy as np
import pytest

from boxloop_model.analysis.label_audit import find_label_issues
from boxloop_model.analysis.label_audit.loose_boxes import find_loose_boxes
from boxloop_model.analysis.label_audit.missing_boxes import find_missing_boxes
from boxloop_model.analysis.label_audit.second_opinion import SecondOpinion
from boxloop_model.data.boxes import Boxes
from support.images import create_random_boxes

XYXY_PX = np.array([[20, 20, 60, 60], [120, 30, 160, 70]], np.float32)


def create_noisy_prediction(ground_truth, rng):
    jittered = ground_truth.with_coordinates(ground_truth.xyxy_px + rng.normal(0, 1, (len(ground_truth), 4)))
    false_positives = create_random_boxes(rng, 2)
    return Boxes.join([jittered.scale_scores(0.8), false_positives.scale_scores(0.2)])


@pytest.mark.parametrize("seed", range(3))
def test_injected_errors_rank_first_with_their_kind(seed):
    rng = np.random.default_rng(seed)
    ground_truths = [Boxes.from_classes(XYXY_PX, rng.integers(0, 3, 2), 3) for _ in range(80)] + [Boxes.empty(3)]
    predictions = [create_noisy_prediction(ground_truth, rng) for ground_truth in ground_truths]
    ground_truths[3] = ground_truths[3][:1]
    ground_truths[5] = Boxes.from_classes(XYXY_PX, (ground_truths[5].classes + np.array([1, 0])) % 3, 3)
    ground_truths[7] = ground_truths[7].with_coordinates(XYXY_PX + np.array([[-8, -8, 8, 8], [0, 0, 0, 0]]))
    top_issues = {issue.example_index: issue for issue in find_label_issues(ground_truths, predictions)[:3]}
    assert {index: issue.kind for index, issue in top_issues.items()} == {3: "missing", 5: "class", 7: "loose"}
    assert top_issues[5].suggested.classes == predictions[5].classes[0]


def test_images_without_boxes_have_no_issues():
    assert find_label_issues([Boxes.empty(3)] * 3, [Boxes.empty(3)] * 3) == []


@pytest.mark.filterwarnings("error")
def test_one_class_without_any_matched_detection_has_no_issues():
    """Two of the regressions then have targets of only one value."""
    ground_truths = [Boxes.from_classes(XYXY_PX[0], [0], 1)] * 12
    predictions = [Boxes.from_classes(XYXY_PX[1], [0], 1).scale_scores(0.9)] * 12
    assert find_label_issues(ground_truths, predictions) == []


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("seed", range(20))
def test_correct_predictions_give_no_issues_and_unrelated_ones_give_valid_scores(seed):
    rng = np.random.default_rng(seed)
    predictions = [create_random_boxes(rng, rng.integers(0, 6)) for _ in range(12)]
    ground_truths = [Boxes.from_classes(boxes.xyxy_px, boxes.classes, 3) for boxes in predictions]
    assert find_label_issues(ground_truths, [boxes.scale_scores(0.9) for boxes in ground_truths]) == []
    assert all(0 < issue.score <= 1 for issue in find_label_issues(ground_truths, predictions[::-1]))


def test_the_second_opinion_finds_what_the_detector_cannot_tell_from_its_own_mistakes():
    """The detector reports a false object on every image, and shares the annotator's mistake on image 7."""
    rng = np.random.default_rng(0)
    objects = Boxes.from_classes(XYXY_PX, [0, 0], 1)
    ground_truths = [objects[:1]] * 60
    ground_truths[7] = objects[:1].with_coordinates(XYXY_PX[:1] + np.array([12, 0, 12, 0]))
    predictions = [Boxes.join([boxes, objects[1:]]).scale_scores(0.6) for boxes in ground_truths]
    embeddings = np.eye(2, 8) + rng.normal(0, 0.05, (60, 2, 8))
    embeddings[3, 1] = embeddings[3, 0]  # here the second detection is a real object
    opinions = [SecondOpinion(objects[:1], image_embeddings) for image_embeddings in embeddings]

    def find_outliers(*arguments):
        scored_issues = [*find_missing_boxes(*arguments), *find_loose_boxes(*arguments)]
        baselines = {issue.kind: issue.score for issue in scored_issues if issue.example_index == 0}
        return {(each.example_index, each.kind) for each in scored_issues if each.score > 3 * baselines[each.kind]}

    assert find_outliers(ground_truths, predictions, []) == set()
    assert find_outliers(ground_truths, predictions, opinions) == {(3, "missing"), (7, "loose")}
