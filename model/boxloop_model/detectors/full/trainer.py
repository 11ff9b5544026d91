"""Trains full models. Each training starts from the pretrained weights, so a deleted annotation has no effect."""

import random
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np
import torch

from boxloop_model.data.boxes import Array, Size
from boxloop_model.data.dataset import Label, LabeledImage
from boxloop_model.data.postprocess import filter_detections
from boxloop_model.detectors.full.architectures import get_network_class
from boxloop_model.detectors.full.checkpoints import PretrainedCheckpoint, load_checkpoint
from boxloop_model.detectors.full.input_size import choose_input_size, get_size_constraint
from boxloop_model.detectors.full.model import FullModel, FullModelMetadata
from boxloop_model.detectors.full.network import Network, NetworkConfig
from boxloop_model.detectors.full.preprocessing import read_resized_pixels, upload_images
from boxloop_model.detectors.full.training import compute_step_count, train_network
from boxloop_model.detectors.full.weight_transfer import transfer_weights
from boxloop_model.detectors.model_files import convert_load_errors, read_model
from boxloop_model.detectors.rejected_classes import find_rejected_classes, sample_examples
from boxloop_model.detectors.settings import PRELIMINARY_TRAINING_SCALE, DetectorSettings
from boxloop_model.interfaces import DetectionModel, predict_all
from boxloop_model.runtime.device import DeviceConfig
from boxloop_model.utils.hashing import compute_hash
from boxloop_model.utils.progress import ProgressCallback, Stage, ignore_progress

# These two apply if only the backbone is pretrained.
MIN_NEW_LAYER_LEARNING_RATE = 3e-4
CALIBRATION_IMAGE_COUNT = 4


class FullTrainer:
    """The DetectorTrainer of one torchvision or transformers detector."""

    def __init__(self, detector_name: str, settings: DetectorSettings) -> None:
        self._detector_name = detector_name
        self._settings = settings
        self._device_config = DeviceConfig.select(settings.device)

    def warm_up(self) -> None:
        """Do nothing, because a saved full model contains all its weights."""

    def has_pretrained_class(self, labels: Sequence[Label]) -> bool:
        return bool(self._checkpoint.match_labels(labels))

    def load(self, directory: Path) -> FullModel:
        metadata, tensors = read_model(directory, FullModelMetadata)
        with convert_load_errors(directory):
            network = self._network_class(metadata, self._device_config)
            network.model.load_state_dict(tensors)
        self._move_to_device(network)
        return FullModel(network, metadata)

    def train(
        self,
        labels: Sequence[Label],
        examples: Sequence[LabeledImage],
        previous_models: Iterable[DetectionModel] = (),
        report_progress: ProgressCallback = ignore_progress,
    ) -> FullModel:
        """Fine-tune the pretrained checkpoint. There is no warm start, so `previous_models` is ignored."""
        return self._train_model(labels, examples, self._settings.effort, report_progress)

    def train_preliminary(
        self,
        labels: Sequence[Label],
        examples: Sequence[LabeledImage],
        report_progress: ProgressCallback = ignore_progress,
    ) -> FullModel:
        return self._train_model(labels, examples, self._settings.effort * PRELIMINARY_TRAINING_SCALE, report_progress)

    def _train_model(
        self,
        labels: Sequence[Label],
        examples: Sequence[LabeledImage],
        training_scale: float,
        report_progress: ProgressCallback,
    ) -> FullModel:
        training_config = self._network_class.training_config
        checkpoint = self._checkpoint
        train_set = [example for example in examples if training_config.trains_on_empty_images or len(example.boxes)]
        has_boxes = _find_classes_with_boxes(train_set, len(labels))
        network_config = NetworkConfig(
            detector=self._detector_name,
            class_count=len(labels),
            size=self._choose_input_size(train_set),
            **checkpoint.config_fields,
        )

        rng = random.Random(f"{self._settings.seed} {len(examples)}")
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(rng.getrandbits(63))
            network = self._network_class(network_config, self._device_config)
            transfer_weights(checkpoint, network, labels)
            self._move_to_device(network)
            network.check_input_size()
            if has_boxes.any():
                if checkpoint.is_backbone_only:
                    _prepare_new_layers(network, train_set)
                step_count = compute_step_count(training_config, len(train_set), training_scale)
                train_network(network, train_set, step_count, rng, report_progress)

        pretrained_labels = checkpoint.match_labels(labels)
        metadata = FullModelMetadata(
            **network_config.model_dump(),
            labels=list(labels),
            thresholds=[training_config.confidence_threshold] * len(labels),
            enabled_classes=[bool(has_boxes[index]) or index in pretrained_labels for index in range(len(labels))],
            checkpoint_source=checkpoint.source,
            input_hash=compute_hash(
                network_config.model_dump(mode="json"),
                checkpoint.source,
                training_scale,
                self._settings.seed,
                [example.fingerprint for example in train_set],
            ),
        )
        return _disable_rejected_classes(FullModel(network, metadata), examples, has_boxes, report_progress)

    def _choose_input_size(self, examples: Sequence[LabeledImage]) -> Size:
        training_config = self._network_class.training_config
        if training_config.has_fixed_input:
            return training_config.input_side_px, training_config.input_side_px
        side_px = self._settings.image_size or training_config.input_side_px
        constraint = get_size_constraint(self._checkpoint.config_fields.get("transformers_config"))
        return choose_input_size([example.image.size for example in examples], side_px, constraint)

    def _move_to_device(self, network: Network) -> None:
        network.to(self._device_config.device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    @cached_property
    def _checkpoint(self) -> PretrainedCheckpoint:
        return load_checkpoint(self._detector_name, self._settings.checkpoint)

    @property
    def _network_class(self) -> type[Network]:
        return get_network_class(self._detector_name)


def _find_classes_with_boxes(examples: Sequence[LabeledImage], class_count: int) -> Array:
    """Return a boolean for each class."""
    has_boxes = np.zeros(class_count, bool)
    for example in examples:
        has_boxes |= example.boxes.class_scores.any(axis=0)
    return has_boxes


def _prepare_new_layers(network: Network, train_set: Sequence[LabeledImage]) -> None:
    """Raise the learning rate of the randomly initialized layers, and calibrate them on the first images."""
    learning_rate = max(network.training_config.learning_rate, MIN_NEW_LAYER_LEARNING_RATE)
    network.training_config = replace(network.training_config, learning_rate=learning_rate)
    images = [example.image for example in train_set[:CALIBRATION_IMAGE_COUNT]]
    pixels = upload_images([read_resized_pixels(image, network.config.size) for image in images], network.device_config)
    network.calibrate_new_layers(network.normalize(pixels))


def _disable_rejected_classes(
    model: FullModel, examples: Sequence[LabeledImage], has_boxes: Array, report_progress: ProgressCallback
) -> FullModel:
    """Return `model` without the pretrained classes that have no annotated box and that `examples` reject.

    `has_boxes` has a boolean per class. Training corrects the other classes, but it needs at least one box to run.
    """
    is_enabled = np.array(model.metadata.enabled_classes)
    is_only_pretrained = is_enabled & ~has_boxes
    if not is_only_pretrained.any():
        return model
    sample = sample_examples(examples)
    predictions = predict_all(
        model, [example.image for example in sample], Stage.CHECKING_PRETRAINED_CLASSES, report_progress
    )
    detections = [filter_detections(boxes, model.thresholds) for boxes in predictions]
    is_rejected = is_only_pretrained & find_rejected_classes(sample, detections, len(model.labels))
    metadata = model.metadata.model_copy(update={"enabled_classes": (is_enabled & ~is_rejected).tolist()})
    return FullModel(model.network, metadata)
