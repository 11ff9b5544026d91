"""Which models are promoted, over runs of many versions. The integration tests do it with real training."""

from boxloop.storage.version_records import CHALLENGER_HASH
from boxloop_model.data.dataset import Label
from support.fake_model import LABELS, NoisyModel

NEW_LABELS = [*LABELS[:2], Label("new")]


def test_in_an_ordinary_run_nearly_every_model_is_promoted(fake_project):
    versions = [fake_project.promote(NoisyModel(0.6 + count / 2000, count), count) for count in range(20, 420, 10)]
    assert sum(bool(version.rejection_reason) for version in versions) <= 2
    assert [len(version.validation_task_ids) for version in versions[7:10]] == [0, 10, 11]
    assert all(set(version.task_ids).isdisjoint(versions[-1].validation_task_ids) for version in versions[8:])


def test_a_worse_model_is_rejected_with_the_reason_and_a_good_one_is_promoted_after_it(fake_project):
    store = fake_project.versions
    fake_project.promote(NoisyModel(0.9))
    reasons = [fake_project.promote(NoisyModel(0.55, seed)).rejection_reason for seed in range(5)]
    assert all(reasons)
    assert "on 30 validation images, where version 1" in reasons[0]
    assert (store.get_current_number(), store.list_numbers()) == (1, [1, 4, 5, 6])
    assert [bool(entry.rejection_reason) for entry in store.read_history()] == [False] + [True] * 5
    assert not fake_project.promote(NoisyModel(0.9, 1)).rejection_reason
    assert store.get_current_number() == 7


def test_small_losses_cannot_add_up(fake_project):
    versions = [fake_project.promote(NoisyModel(1 - step * 0.04)) for step in range(10)]
    assert not versions[1].rejection_reason
    assert versions[-1].rejection_reason
    assert fake_project.versions.get_current().score.ap > 0.8 * versions[0].score.ap


def test_small_losses_cannot_add_up_after_the_label_set_has_changed(fake_project):
    fake_project.promote(NoisyModel(1.0))
    versions = [fake_project.promote(NoisyModel(0.92 - step * 0.04, labels=NEW_LABELS)) for step in range(10)]
    assert not versions[1].rejection_reason
    assert versions[-1].rejection_reason
    assert fake_project.versions.get_current().score.ap > 0.8 * versions[0].score.ap


def test_without_a_validation_set_a_model_must_fit_its_training_set(fake_project):
    fake_project.promote(NoisyModel(0.9), 30)
    assert not fake_project.promote(NoisyModel(0.75), 31).rejection_reason
    assert "AP50" in fake_project.promote(NoisyModel(0.1), 32).rejection_reason
    broken = NoisyModel(0.9)
    broken.predict = lambda image: NoisyModel(1).predict(image).scale_scores(float("nan"))
    assert "not finite" in fake_project.promote(broken, 33).rejection_reason


def test_a_model_for_a_changed_label_set_is_promoted(fake_project):
    fake_project.promote(NoisyModel(0.9))
    assert not fake_project.promote(NoisyModel(0.2, labels=NEW_LABELS)).rejection_reason


def test_another_detector_is_promoted_only_if_it_is_better(fake_project):
    fake_project.promote(NoisyModel(0.7))
    assert fake_project.promote(NoisyModel(0.7, name="ssd"), input_hash=CHALLENGER_HASH).is_outperformed
    assert not fake_project.promote(NoisyModel(0.85, name="ssd"), input_hash=CHALLENGER_HASH).rejection_reason
    assert fake_project.promote(NoisyModel(0.85)).is_outperformed
    assert not fake_project.promote(NoisyModel(1.0)).rejection_reason


def test_a_rejected_model_that_the_user_pins_becomes_the_baseline(fake_project):
    fake_project.promote(NoisyModel(1.0))
    fake_project.versions.pin(fake_project.promote(NoisyModel(0.6)).number)
    fake_project.versions.unpin()
    assert not fake_project.promote(NoisyModel(0.62)).rejection_reason
