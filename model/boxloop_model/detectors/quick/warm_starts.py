"""Selects the previous model from which a training continues, and adapts it to changed labels."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
import torch

from boxloop_model.data.boxes import Boxes
from boxloop_model.data.dataset import Label, LabeledImage
from boxloop_model.detectors.quick.ensemble import PrequentialSample
from boxloop_model.detectors.quick.model import QuickModel

MIN_WARM_START_IMAGES = 4  # with a box of a class that was added later


def collect_fingerprints(examples: Iterable[LabeledImage]) -> frozenset[str]:
    return frozenset(example.fingerprint for example in examples)


def change_labels(model: QuickModel, labels: Sequence[Label]) -> QuickModel:
    """Return a trained `model` with `labels`, for further training. A class keeps its weights if it keeps its name."""
    assert model.network is not None
    class_map = np.array([[old.name == new.name for new in labels] for old in model.labels], np.float32)

    def map_classes(boxes: Boxes) -> Boxes:
        class_scores = boxes.class_scores @ class_map
        return Boxes(boxes.xyxy_px, class_scores)[class_scores.any(axis=1)]

    samples = [
        PrequentialSample(sample.predictions.map_sources(map_classes), map_classes(sample.ground_truth))
        for sample in model.prequential_samples
    ]
    network = model.network.copy_with_classes(torch.from_numpy(class_map))
    return replace(model, labels=list(labels), network=network, prequential_samples=samples)


def find_warm_start(
    previous_models: Iterable[QuickModel], untrained_model: QuickModel, examples: Sequence[LabeledImage]
) -> QuickModel | None:
    """Return the newest of `previous_models` that training can continue from.

    Its training scale and seed must be those of `untrained_model`. A model that records neither is assumed to match,
    unless a newer one shows that the settings have changed.
    """
    settings_changed = False
    for model in previous_models:
        if model.training_scale is None and model.seed is None:
            has_same_settings = not settings_changed
        else:
            has_same_settings = (
                model.training_scale == untrained_model.training_scale and model.seed == untrained_model.seed
            )
        settings_changed |= not has_same_settings
        if has_same_settings and _is_valid_warm_start(model, untrained_model, examples):
            return model
    return None


def _is_valid_warm_start(model: QuickModel, untrained_model: QuickModel, examples: Sequence[LabeledImage]) -> bool:
    fingerprints = collect_fingerprints(examples)
    return (
        model.network is not None
        and not model.is_preliminary
        and model.labels == untrained_model.labels
        and model.initial_fingerprint == untrained_model.initial_fingerprint
        and model.tiling == untrained_model.tiling
        and model.feature_store.fingerprint == untrained_model.feature_store.fingerprint
        # Further training cannot reliably undo an annotation that has since been edited or deleted.
        and model.trained_fingerprints <= fingerprints
        and len(fingerprints) < 2 * len(model.trained_fingerprints)
        and not _has_undertrained_class(model.trained_fingerprints, examples)
    )


def _has_undertrained_class(trained_fingerprints: frozenset[str], examples: Sequence[LabeledImage]) -> bool:
    """Return whether a class that was added later needs training from scratch.

    The loss ignores an unannotated object only as far as the model recognizes its class. With few or no boxes of the
    class, it has been trained on as background, which a warm start is too short to undo. So training restarts each
    time the number of images with that class doubles, until it has reached `MIN_WARM_START_IMAGES`.
    """
    trained_examples = [example for example in examples if example.fingerprint in trained_fingerprints]
    added_classes = {class_index for example in trained_examples for class_index in example.unannotated_classes}
    for class_index in added_classes:
        trained_count = sum(class_index in example.boxes.classes for example in trained_examples)
        total_count = sum(class_index in example.boxes.classes for example in examples)
        if trained_count < MIN_WARM_START_IMAGES and total_count >= max(1, 2 * trained_count):
            return True
    return False
