"""The inputs that the heads are trained on: labeled images, their tiles, and a few augmented views of each.

Tiles and views are seeded by the image's content, so their features stay cached from one training to the next.
"""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial

from torch import Tensor

from boxloop_model.data import transforms
from boxloop_model.data.boxes import Boxes
from boxloop_model.data.dataset import LabeledImage
from boxloop_model.data.images import LazyImage
from boxloop_model.features.store import FeatureStore
from boxloop_model.features.tiling import TilingConfig
from boxloop_model.features.types import ImageFeatures

VIEW_BUDGET = 200  # over all inputs; each view must be encoded, and views matter most while labels are few
MAX_VIEWS_PER_INPUT = 4  # including the unchanged input
MAX_TILES_WITH_BOXES = 5  # per image
MAX_EMPTY_TILES = 2  # per image
MAX_FEATURES_IN_MEMORY = 500  # about 1.4 MB each
MIN_VISIBLE_FRACTION = 0.4  # of a box's area; a box that a tile or a view truncates further is dropped
MIN_BOX_SIDE_PX = 3  # in input pixels; smaller objects are trained on only in tiles


@dataclass(frozen=True, eq=False)
class TrainingSample:
    example: LabeledImage
    """The labeled image from which the sample is derived."""
    image: LazyImage
    """That image, one of its tiles, or an augmented view of either."""
    boxes: Boxes
    """The ground truth, in the input's pixels."""
    get_features: Callable[[], ImageFeatures]
    """Returns the features of `image` with proposals, and computes them if they are not cached."""
    get_box_embeddings: Callable[[], Tensor]
    """Returns the encoder's pooled features of `boxes`, shape (boxes, channels)."""


def create_training_samples(
    examples: Sequence[LabeledImage], tiling: TilingConfig, feature_store: FeatureStore, training_scale: float
) -> list[TrainingSample]:
    """Return the samples of all `examples`, in order. No features are computed yet.

    A `training_scale` below 1 reduces the number of views.
    """

    @lru_cache(MAX_FEATURES_IN_MEMORY)
    def get_features(image: LazyImage) -> ImageFeatures:
        return feature_store.get_features(image, tiling.compute_input_size(image.size), with_proposals=True)

    inputs = [(example, part) for example in examples for part in split_into_tiles(example, tiling)]
    nonempty_count = sum(len(part.boxes) > 0 for _, part in inputs)
    # If most inputs have no boxes, those are varied enough without augmentation.
    augments_empty_inputs = 2 * nonempty_count >= len(inputs)
    view_count = _compute_view_count(len(inputs) if augments_empty_inputs else nonempty_count, training_scale)
    samples = []
    for example, part in inputs:
        views = [part]
        if augments_empty_inputs or len(part.boxes):
            augmentations = _create_augmentations(part.image)[: view_count - 1]
            views += [_transform_example(part, augmentation) for augmentation in augmentations]
        for view in views:
            input_size = tiling.compute_input_size(view.image.size)
            boxes = view.boxes.resize(view.image.size, input_size)
            boxes = boxes[boxes.wh_px.max(axis=1) >= MIN_BOX_SIDE_PX]
            get_embeddings = partial(feature_store.get_box_embeddings, view.image, input_size, boxes.xyxy_px)
            samples.append(
                TrainingSample(example, view.image, boxes, partial(get_features, view.image), get_embeddings)
            )
    return samples


def split_into_tiles(example: LabeledImage, tiling: TilingConfig) -> list[LabeledImage]:
    """Return `example` and the deterministic sample of its tiles that is used for training."""
    tile_examples = [_transform_example(example, tile) for tile in tiling.create_tiles(example.image.size)]
    random.Random(transforms.get_image_seed(example.image)).shuffle(tile_examples)
    tiles_with_boxes = [tile for tile in tile_examples if len(tile.boxes)]
    empty_tiles = [tile for tile in tile_examples if not len(tile.boxes)]
    return [example, *tiles_with_boxes[:MAX_TILES_WITH_BOXES], *empty_tiles[:MAX_EMPTY_TILES]]


def list_examples(samples: Sequence[TrainingSample]) -> list[LabeledImage]:
    """Return the examples from which `samples` are derived, each once and in order."""
    return list(dict.fromkeys(sample.example for sample in samples))


def _compute_view_count(augmented_input_count: int, training_scale: float) -> int:
    """Return the number of views of each augmented input, including the unchanged one."""
    affordable_count = min(MAX_VIEWS_PER_INPUT, VIEW_BUDGET / max(augmented_input_count, 1))
    return max(1, round(affordable_count * min(training_scale, 1) + 0.01))  # the offset rounds halves up


def _create_augmentations(image: LazyImage) -> list[transforms.ImageTransform]:
    """Return a flip, a flipped zoom in and a zoom out."""
    rng = random.Random(transforms.get_image_seed(image))
    image_width, image_height = image.size

    def create_random_crop(relative_size: float, flipped: bool) -> transforms.ImageTransform:
        width = max(1, round(image_width * relative_size))
        height = max(1, round(image_height * relative_size))
        left = round(rng.random() * (image_width - width))
        top = round(rng.random() * (image_height - height))
        return transforms.create_crop((left, top, left + width, top + height), flipped)

    return [
        transforms.create_flip(image.size),
        create_random_crop(0.7, flipped=True),
        create_random_crop(1.4, flipped=False),
    ]


def _transform_example(example: LabeledImage, transform: transforms.ImageTransform) -> LabeledImage:
    boxes = transform.map_boxes(example.boxes, MIN_VISIBLE_FRACTION)
    return LabeledImage(transform.apply(example.image), boxes, example.unannotated_classes)
