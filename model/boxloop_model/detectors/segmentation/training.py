"""Learns a project's convention on top of the frozen segmenter, and keeps only what gains on held-out images."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from scipy import ndimage
from torch import Tensor
from torch.nn import functional

from boxloop_model.data.boxes import Array
from boxloop_model.data.dataset import LabeledImage
from boxloop_model.data.outlined_boxes import get_outline, rasterize_object
from boxloop_model.data.outlines import Mask, compute_mask_iou
from boxloop_model.data.shapes import Shape
from boxloop_model.detectors.segmentation.convention import Convention
from boxloop_model.detectors.segmentation.crops import crop_image, crop_maps
from boxloop_model.detectors.segmentation.head import (
    APPEARANCE_CHANNELS,
    CROP_SIZE,
    MAX_LOGIT,
    PromptedObject,
    RegionHead,
    prompt_with_box,
)
from boxloop_model.features.segmenter import Prompt, Segmenter
from boxloop_model.utils.progress import ProgressCallback, Stage, track_progress

MIN_IMAGE_COUNT = 8
MAX_IMAGE_COUNT = 80
VALIDATION_INTERVAL = 4
"""One image in this many is held out."""
PROMPT_COUNT = 600
MAX_PROMPT_COUNT = 2400
"""The limit at a high effort. Each prompt takes 0.4 MB of memory."""
MIN_PROMPTS_PER_IMAGE = 3
CLICKS_PER_IMAGE = 3
JITTER_FRACTION = 0.05
"""The standard deviation of each side of a training box, as a fraction of its size: a detector's error."""
STEP_COUNT = 400
MIN_STEP_COUNT = 60
BATCH_SIZE = 24
LEARNING_RATE = 5e-3
LOGIT_OFFSETS = (0.0, 0.5, -0.5, 1.0, -1.0, 1.5, -1.5, 2.0, -2.0)
MIN_IOU_GAIN = 0.005
MIN_STANDARD_ERRORS = 1.0


class _Sample(NamedTuple):
    prompted: PromptedObject
    target: Mask
    target_crop: Tensor
    """The fraction of each cell that `target` covers, shape (CROP_SIDE, CROP_SIDE)."""


class _ImageSamples(NamedTuple):
    boxes: list[_Sample]
    click_ious: Array
    """The IoU of each of a click's three candidates, then that of the segmenter's choice, shape (clicks, 4)."""


@dataclass(frozen=True)
class ConventionTrainer:
    segmenter: Segmenter
    shapes: Sequence[Shape]
    """One per class."""
    training_scale: float
    seed: int
    report_progress: ProgressCallback

    def train(self, examples: Sequence[LabeledImage]) -> Convention:
        usable = {example.image.key: example for example in examples if self._list_targets(example)}
        selected = [usable[key] for key in sorted(usable)[:MAX_IMAGE_COUNT]]  # the key is a content hash
        if len(selected) < MIN_IMAGE_COUNT:
            return Convention()
        rng = np.random.default_rng(self.seed)
        total_prompt_count = min(MAX_PROMPT_COUNT, PROMPT_COUNT * self.training_scale)
        prompt_count = max(MIN_PROMPTS_PER_IMAGE, round(total_prompt_count / len(selected)))
        images = [
            self._collect_samples(example, prompt_count, rng)
            for example in track_progress(selected, Stage.ENCODING, self.report_progress)
        ]
        validation_images = images[::VALIDATION_INTERVAL]
        train_images = [each for index, each in enumerate(images) if index % VALIDATION_INTERVAL]

        train_samples = [sample for each in train_images for sample in each.boxes]
        corrections = [Convention(logit_offset=_fit_offset(train_samples)), Convention(self._fit_head(train_samples))]
        convention = _select_correction(corrections, validation_images)
        return replace(convention, click_candidate=_select_click_candidate(train_images, validation_images))

    def _list_targets(self, example: LabeledImage) -> list[int]:
        """Return the objects whose extent is known exactly. For a rotated class, a plain box has the rotation 0."""
        shapes = [self.shapes[class_index] for class_index in example.boxes.classes]
        return [
            index
            for index, shape in enumerate(shapes)
            if shape == Shape.ROTATED or (shape != Shape.BOX and get_outline(example.boxes, index))
        ]

    def _collect_samples(self, example: LabeledImage, prompt_count: int, rng: np.random.Generator) -> _ImageSamples:
        image = example.image
        boxes = example.boxes
        samples = []
        click_ious = []
        indices = rng.permutation(self._list_targets(example))[:prompt_count].tolist()
        for order, index in enumerate(indices):
            target = rasterize_object(boxes, index, image.size)
            target_image = Image.fromarray(target.to_bitmap()).convert("L")
            for _ in range(order, prompt_count, len(indices)):  # few objects share the prompts evenly
                offsets_px = rng.normal(0, JITTER_FRACTION, 4) * np.tile(boxes.wh_px[index], 2) * rng.uniform(0, 1.5)
                xyxy_px = boxes.xyxy_px[index] + offsets_px
                prompted = prompt_with_box(self.segmenter, image, xyxy_px, int(boxes.classes[index]))
                samples.append(_Sample(prompted, target, crop_image(target_image, prompted.window, CROP_SIZE)[0]))
            if order < CLICKS_PER_IMAGE:
                click_ious.append(self._compute_click_ious(example, target, target_image))
        return _ImageSamples(samples, np.array(click_ious))

    def _compute_click_ious(self, example: LabeledImage, target: Mask, target_image: Image.Image) -> Array:
        """Return a row of `click_ious`, measured on a grid of the segmenter's input size."""
        size = example.image.size
        prompt = Prompt(None, find_inner_point(target)[None], np.ones(1, bool))
        logits, predicted_ious = self.segmenter.decode(example.image, prompt, is_ambiguous=True)
        grid_size = (2 * logits.shape[2], 2 * logits.shape[1])
        masks = crop_maps(logits, (0, 0, *size), size, grid_size) > 0
        ious = _compute_bitmap_ious(masks, crop_image(target_image, (0, 0, *size), grid_size) > 0.5)
        return torch.cat([ious, ious[predicted_ious.argmax(), None]]).numpy()

    def _fit_head(self, samples: Sequence[_Sample]) -> RegionHead:
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(self.seed)
            head = RegionHead(len(self.shapes))
        step_count = max(MIN_STEP_COUNT, round(STEP_COUNT * self.training_scale))
        optimizer = torch.optim.AdamW(head.parameters(), LEARNING_RATE, weight_decay=0.05)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, LEARNING_RATE, total_steps=step_count, pct_start=0.1)
        batches = _iterate_batches(samples, np.random.default_rng(self.seed))
        for _ in track_progress(range(step_count), Stage.TRAINING, self.report_progress):
            inputs, classes, targets = next(batches)
            logits = MAX_LOGIT * inputs[:, 0] + head(inputs, classes)
            optimizer.zero_grad()
            functional.binary_cross_entropy_with_logits(logits, targets).backward()
            optimizer.step()
            schedule.step()
        return head.requires_grad_(False)


def find_inner_point(mask: Mask) -> Array:
    """Return the x and y in pixels of the point that is farthest from the mask's boundary."""
    left, top, right, bottom = mask.extent_px
    distances = ndimage.distance_transform_edt(np.pad(mask.to_bitmap()[top:bottom, left:right], 1))
    row, column = np.unravel_index(distances.argmax(), distances.shape)
    return np.array([left + column, top + row]) - 0.5


def _iterate_batches(samples: Sequence[_Sample], rng: np.random.Generator) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Yield inputs, classes and targets. Each batch is mirrored at random along each axis."""
    inputs = torch.stack([sample.prompted.head_input for sample in samples])
    classes = torch.tensor([sample.prompted.class_index for sample in samples])
    targets = torch.stack([sample.target_crop for sample in samples])
    while True:
        indices = torch.from_numpy(rng.integers(len(samples), size=BATCH_SIZE))
        axes = [axis for axis in (-1, -2) if rng.random() < 0.5]
        batch = inputs[indices].flip(axes)
        for axis in axes:
            batch[:, APPEARANCE_CHANNELS - 1 - axis] *= -1  # x, then y, keeps its direction
        yield batch.contiguous(memory_format=torch.channels_last), classes[indices], targets[indices].flip(axes)


def _fit_offset(samples: Sequence[_Sample]) -> float:
    """Return the entry of LOGIT_OFFSETS with the highest mean IoU."""
    logits = MAX_LOGIT * torch.stack([sample.prompted.head_input[0] for sample in samples])
    targets = torch.stack([sample.target_crop for sample in samples]) > 0.5
    return max(LOGIT_OFFSETS, key=lambda offset: float(_compute_bitmap_ious(logits + offset > 0, targets).mean()))


def _select_correction(corrections: Sequence[Convention], validation_images: Sequence[_ImageSamples]) -> Convention:
    """Return the best of `corrections` that gains over the frozen segmenter, or else none, with the IoUs."""
    frozen_ious = _compute_image_ious(Convention(), validation_images)
    ious = [_compute_image_ious(each, validation_images) for each in corrections]
    has_gain = [is_significant_gain(each - frozen_ious) for each in ious]
    best_index = max(range(len(corrections)), key=lambda index: (has_gain[index], ious[index].mean()))
    return replace(
        corrections[best_index] if has_gain[best_index] else Convention(),
        frozen_iou=round(float(frozen_ious.mean()), 4),
        learned_iou=round(float(ious[best_index].mean()), 4),
    )


def _select_click_candidate(
    train_images: Sequence[_ImageSamples], validation_images: Sequence[_ImageSamples]
) -> int | None:
    index = int(np.concatenate([each.click_ious for each in train_images]).mean(axis=0)[:-1].argmax())
    ious = np.array([each.click_ious.mean(axis=0) for each in validation_images])
    return index if is_significant_gain(ious[:, index] - ious[:, -1]) else None


def _compute_image_ious(convention: Convention, images: Sequence[_ImageSamples]) -> Array:
    """Return the mean IoU of each image's boxes, shape (images,)."""

    def compute_iou(sample: _Sample) -> float:
        return compute_mask_iou(convention.render_mask(sample.prompted), sample.target)

    return np.array([np.mean(list(map(compute_iou, image.boxes))) for image in images])


def _compute_bitmap_ious(first: Tensor, second: Tensor) -> Tensor:
    """The Boolean arguments broadcast to (bitmaps, rows, columns). The result has the shape (bitmaps,)."""
    return (first & second).sum(dim=(1, 2)) / (first | second).sum(dim=(1, 2)).clamp(min=1)


def is_significant_gain(iou_gains: Array, min_gain: float = MIN_IOU_GAIN) -> bool:
    """`iou_gains` has one entry per held-out image."""
    standard_error = iou_gains.std(ddof=1) / len(iou_gains) ** 0.5
    return bool(iou_gains.mean() > max(min_gain, MIN_STANDARD_ERRORS * standard_error))
