"""Brief updates of a quick model, and its open-vocabulary member, with the real frozen networks."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from boxloop_model.data.boxes import Boxes
from boxloop_model.data.coco import read_coco_dataset
from boxloop_model.data.dataset import Label
from boxloop_model.data.images import LazyImage
from boxloop_model.data.postprocess import filter_detections
from boxloop_model.detectors import select_ranking_model
from boxloop_model.detectors.quick.tuning import remove_open_vocabulary
from boxloop_model.evaluation.average_precision import compute_ap
from boxloop_model.evaluation.corrections import LENIENT_ACCEPTED_IOU, count_corrections
from boxloop_model.strategies import create_strategy
from boxloop_model.utils.progress import Stage
from support.images import SHAPE_LABELS, create_shapes_example

EXAMPLES = [create_shapes_example(seed) for seed in range(4)]
TEST_EXAMPLES = [create_shapes_example(seed) for seed in (100, 101)]


def compute_test_ap50(model, examples=TEST_EXAMPLES):
    detections = [filter_detections(model.predict(example.image), model.thresholds) for example in examples]
    return compute_ap([example.boxes for example in examples], detections).ap50


def update_and_count_steps(trainer, labels, examples, previous_model):
    totals_by_stage = {}
    model = trainer.update(
        labels, examples, [previous_model], lambda stage, _, total: totals_by_stage.update({stage: total})
    )
    return model, totals_by_stage[Stage.TRAINING]


def insert_first_class(example, unannotated_classes=frozenset()):
    boxes = Boxes.from_classes(example.boxes.xyxy_px, example.boxes.classes + 1, len(SHAPE_LABELS) + 1)
    return replace(example, boxes=boxes, unannotated_classes=unannotated_classes)


@pytest.fixture(scope="module")
def trainer(get_cached_trainer):
    return get_cached_trainer(open_vocabulary=True).quick_trainer


@pytest.fixture(scope="module")
def model(trainer):
    model = trainer.train(SHAPE_LABELS, [])
    for example_count in (2, 3):
        model = trainer.update(SHAPE_LABELS, EXAMPLES[:example_count], [model])
    return model


def test_updates_give_accurate_boxes_that_survive_saving(trainer, model, tmp_path):
    assert compute_test_ap50(model) > 85
    assert len(model.prequential_samples) == 1
    model.save(tmp_path)
    loaded_model = trainer.load(tmp_path)
    assert loaded_model.is_preliminary
    assert loaded_model.open_vocabulary
    image = TEST_EXAMPLES[0].image
    assert np.array_equal(loaded_model.predict(image).class_scores, model.predict(image).class_scores)


def test_the_first_example_corrects_the_names_without_the_encoder(trainer, monkeypatch):
    zero_shot_model = trainer.train(SHAPE_LABELS, [])
    monkeypatch.setattr(zero_shot_model.feature_store, "get_features", None)
    model = trainer.update(SHAPE_LABELS, EXAMPLES[:1], [zero_shot_model])
    assert model.is_preliminary
    assert compute_test_ap50(model) >= compute_test_ap50(zero_shot_model) > 0
    assert model.open_vocabulary.heads.class_weights.any()


def test_names_alone_save_actions_without_a_flood_on_crowded_photos(trainer, shared_data):
    dataset = read_coco_dataset(shared_data / "aquarium" / "pool-10.json", shared_data / "aquarium" / "images")
    model = trainer.train(dataset.labels, [])
    counts = Counter()
    for example in dataset.examples[:4]:
        shown = filter_detections(model.predict(example.image), model.thresholds)
        counts += count_corrections(shown, example.boxes, LENIENT_ACCEPTED_IOU)
    assert counts["accepted"] > counts["deleted"]


def test_a_correction_takes_no_more_steps_than_a_new_annotation(trainer, model):
    _, expected_step_count = update_and_count_steps(trainer, SHAPE_LABELS, EXAMPLES, model)
    edited_examples = [EXAMPLES[0], replace(EXAMPLES[1], boxes=EXAMPLES[1].boxes[:1])]  # the third is deleted
    edited_model, step_count = update_and_count_steps(trainer, SHAPE_LABELS, edited_examples, model)
    assert step_count == expected_step_count
    assert edited_model.trained_fingerprints == {example.fingerprint for example in edited_examples}
    assert len(edited_model.prequential_samples) == 1  # the edited image is no valid test

    examples = [insert_first_class(example, frozenset({0})) for example in EXAMPLES[:3]]
    extended_model, step_count = update_and_count_steps(trainer, [Label("giraffe"), *SHAPE_LABELS], examples, model)
    assert step_count == expected_step_count
    assert compute_test_ap50(extended_model, list(map(insert_first_class, TEST_EXAMPLES))) > 85


def test_full_training_never_continues_from_a_preliminary_model(trainer, model):
    def stop_at_encoding(stage, done, total):
        raise InterruptedError(total)

    with pytest.raises(InterruptedError, match=str(4 * 3)):  # every view of every example
        trainer.train(SHAPE_LABELS, EXAMPLES[:3], [model], stop_at_encoding)


def test_ranking_does_not_run_the_open_vocabulary_member(trainer, model, monkeypatch):
    assert not select_ranking_model(trainer.train(SHAPE_LABELS, [])).can_detect
    monkeypatch.setattr(model.open_vocabulary.patch_store, "get_features", None)
    assert len(select_ranking_model(model).predict(TEST_EXAMPLES[0].image))


def test_default_order_starts_with_the_image_that_matches_a_missing_name(trainer, model, portrait_path):
    assert select_ranking_model(model).compute_name_scores(TEST_EXAMPLES[0].image) is None  # it has every class
    ranking_model = select_ranking_model(trainer.train([Label("military uniform")], []))
    images = [*(example.image for example in EXAMPLES), LazyImage.from_file(portrait_path)]
    strategy = create_strategy("default")
    unlabeled = strategy.assess_batch(ranking_model, images)
    assert np.argmax([features["names"] for features in unlabeled]) == len(EXAMPLES)
    assert next(strategy.order(unlabeled, [], 1)) == len(EXAMPLES)

    negative = replace(EXAMPLES[0], boxes=Boxes.empty(1))
    assert "names" in strategy.recall_all(ranking_model, [negative] * 100)[0]
    assert "names" not in strategy.recall_all(ranking_model, [negative] * 101)[0]


def test_open_vocabulary_member_is_used_only_where_it_can_help(trainer, model, get_cached_trainer, tmp_path):
    assert trainer.train([Label("person"), Label("helmet")], []).open_vocabulary
    assert not trainer.train([Label("person"), Label("lorry")], []).open_vocabulary
    assert not trainer.train([Label(f"part {index}") for index in range(201)], []).open_vocabulary
    assert not trainer.train(SHAPE_LABELS, [], [remove_open_vocabulary(model)]).open_vocabulary
    trainer_without_weights = get_cached_trainer(open_vocabulary=True, open_vocabulary_model=str(tmp_path))
    assert not trainer_without_weights.train(SHAPE_LABELS, []).can_detect
