"""The hashes that tell whether a stored result is still valid. Each lists its inputs as explicit JSON data.

They are stored, so a change to one makes every project repeat that work once.
"""

import hashlib
from collections.abc import Sequence
from itertools import chain
from typing import Any

from boxloop.label_studio.label_config import RECTANGLE, ImageSource, LabelBinding, LabelConfig
from boxloop.settings import Settings
from boxloop.storage.project_settings import SimilarityQuery
from boxloop_model.data.dataset import Label
from boxloop_model.data.shapes import Shape
from boxloop_model.detectors.settings import COMPACT, DEFAULT_SEGMENTER, OPEN_VOCABULARY
from boxloop_model.interfaces import DetectionModel
from boxloop_model.utils.hashing import compute_hash

TRAINING_SETTINGS = ("checkpoint", "detector", "effort", "encoder", "image_size", "proposer", "seed")
SETTINGS_BY_DETECTOR = {OPEN_VOCABULARY: ("open_vocabulary_model",), COMPACT: ("compact_backbone",)}
CHALLENGER_SETTINGS = ("full_detector", "checkpoint", "image_size", "effort")
STRATEGY_SETTINGS = ("strategy", "cald_beta", "cald_expansion", "cald_stage_two", "cald_augmentations")
CYCLE_SETTINGS = (
    "device",
    "full_from",
    "keep_versions",
    "min_labels",
    "open_vocabulary",
    "queue_length",
    "shortlist",
    "threshold",
)
DISPLAY_HASH_LENGTH = 6  # it is part of a version's name


def compute_config_hash(config: LabelConfig) -> str:
    bindings = [
        [
            _list_labels([binding.label]),
            binding.stored,
            binding.image_tag,
            binding.control,
            binding.control_type,
            binding.tool_control,
            binding.threshold,
            *_list_outline_tools(binding),
        ]
        for binding in config.bindings
    ]
    return compute_hash(config.data_keys, bindings)


def compute_display_hash(config: LabelConfig, threshold: float | None) -> str:
    """Hash the inputs that pre-annotations have besides the model and the image."""
    return compute_hash(compute_config_hash(config), threshold)[:DISPLAY_HASH_LENGTH]


def compute_preannotation_hash(version_number: int, display_hash: str, sources: Sequence[ImageSource]) -> str:
    return compute_hash(version_number, display_hash, sources)


def compute_query_hashes(queries: Sequence[SimilarityQuery]) -> list[str]:
    """Return the hash to store, then the one that release 0.2 stored for the same inputs."""
    values = [[query.task_id, query.image_index, query.xyxy_normalized, query.upload] for query in queries]
    texts = ["Reference(task_id={!r}, item={!r}, xyxy_share={!r}, upload={!r})".format(*each) for each in values]
    return [compute_hash(values), _hash_text_of_release_0_2(f"[{', '.join(texts)}],")]


def compute_acquisition_hash(settings: Settings, model: DetectionModel | None) -> str:
    """Hash what must be equal for acquisition features of different model versions to be comparable."""
    model_inputs = model and [_list_labels(model.labels), model.feature_space]
    return compute_hash(_list_settings(settings, STRATEGY_SETTINGS), model_inputs)


def compute_settings_hash(settings: Settings) -> str:
    """Hash every setting that can change the result of a cycle."""
    detector_names = chain.from_iterable(SETTINGS_BY_DETECTOR.values())
    names = (*TRAINING_SETTINGS, *detector_names, *CHALLENGER_SETTINGS, *STRATEGY_SETTINGS, *CYCLE_SETTINGS)
    return compute_hash(_list_settings(settings, names) + _list_segmenter(settings))


def compute_training_hashes(settings: Settings, labels: Sequence[Label], fingerprints: list[str]) -> list[str]:
    """Return the hash to store, then the one that release 0.2 stored for the same inputs."""
    values = _list_settings(settings, (*TRAINING_SETTINGS, *SETTINGS_BY_DETECTOR.get(settings.detector, ())))
    values += _list_segmenter(settings)
    return [
        compute_hash(values, _list_labels(labels), fingerprints),
        _hash_text_of_release_0_2(repr(values), _format_labels_of_release_0_2(labels), repr(fingerprints)),
    ]


def compute_challenger_hashes(settings: Settings, labels: Sequence[Label]) -> list[str]:
    """Return the hash to store, then the one that release 0.2 stored for the same inputs."""
    values = _list_settings(settings, (*CHALLENGER_SETTINGS, *SETTINGS_BY_DETECTOR.get(settings.full_detector, ())))
    return [
        compute_hash(values, _list_labels(labels)),
        _hash_text_of_release_0_2(_format_labels_of_release_0_2(labels), *(repr(value) for _, value in values)),
    ]


def _list_settings(settings: Settings, names: Sequence[str]) -> list[tuple[str, Any]]:
    return [(name, getattr(settings, name)) for name in names]


def _list_labels(labels: Sequence[Label]) -> list[Any]:
    return [[label.name, label.pretrained_classes, *_list_shape(label)] for label in labels]


def _list_shape(label: Label) -> list[str]:
    """This and the next two lists are empty for defaults, so that the hashes of earlier releases stay valid."""
    return [] if label.shape == Shape.BOX else [label.shape]


def _list_outline_tools(binding: LabelBinding) -> list[Any]:
    if binding.tool == RECTANGLE and not binding.alternatives:
        return []
    return [[each.tool, each.control, each.stored, each.tool_control] for each in (binding, *binding.alternatives)]


def _list_segmenter(settings: Settings) -> list[tuple[str, Any]]:
    values: list[tuple[str, Any]] = [("tighten_boxes", True)] if settings.tighten_boxes else []
    return values if settings.segmenter == DEFAULT_SEGMENTER else [*values, ("segmenter", settings.segmenter)]


def _hash_text_of_release_0_2(*parts: str) -> str:
    """Release 0.2 hashed the `repr` of a tuple. Recognizing its hashes keeps an upgrade from repeating work."""
    return hashlib.sha256(f"({', '.join(parts)})".encode()).hexdigest()[:24]


def _format_labels_of_release_0_2(labels: Sequence[Label]) -> str:
    texts = [f"Label(name={label.name!r}, means={label.pretrained_classes!r})" for label in labels]
    texts += [shape for label in labels for shape in _list_shape(label)]  # that release had only boxes
    return f"[{', '.join(texts)}]"
