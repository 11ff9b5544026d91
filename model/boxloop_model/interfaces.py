"""The protocols that every detector implements: a trainer, and the model that it returns."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from boxloop_model.data.boxes import Array, Boxes
from boxloop_model.data.dataset import Label, LabeledImage
from boxloop_model.data.images import LazyImage
from boxloop_model.utils.progress import ProgressCallback, ignore_progress, track_progress

if TYPE_CHECKING:
    from boxloop_model.data.box_batch import BoxBatch


class DetectionModel(Protocol):
    """A trained detector. All boxes are in the pixels of the image that is passed in."""

    @property
    def labels(self) -> Sequence[Label]:
        """The classes, in the order of the score columns."""

    @property
    def thresholds(self) -> Array:
        """The minimum confidence of a pre-annotation, shape (classes,)."""

    @property
    def name(self) -> str:
        """The name of the detector that trained this model."""

    @property
    def can_detect(self) -> bool:
        """False if the model was trained on no box and has no enabled pretrained class."""

    @property
    def has_proposals(self) -> bool:
        """False if the model has no proposal stage, so that `propose_boxes` only repeats its detections.

        If true, the model is also a TwoStageModel.
        """

    @property
    def feature_space(self) -> str:
        """An identifier that is equal for models whose embeddings can be compared."""

    @property
    def batch_size(self) -> int:
        """The number of images to pass to one call of `prefetch` or `predict_batch`."""

    def prefetch(self, images: Sequence[LazyImage]) -> None:
        """Compute in batches what later calls for these `images` would compute one by one."""

    def predict_batch(self, images: Sequence[LazyImage]) -> BoxBatch:
        """Return what `predict` does for each image, as tensors on the model's device."""

    def predict(self, image: LazyImage) -> Boxes:
        """Return all candidates by descending confidence. `filter_detections` selects those for an annotator."""

    def propose_boxes(self, image: LazyImage) -> Boxes:
        """Return class-agnostic proposals, with scores of shape (boxes, 1). This needs no training."""

    def compute_embeddings(self, image: LazyImage, boxes: Boxes) -> tuple[Array, Array]:
        """Return the embedding of the image, shape (channels,), and those of `boxes`, shape (boxes, channels)."""

    def compute_name_scores(self, image: LazyImage) -> Array | None:
        """Return how well the image matches each label's name, shape (classes,), whatever the model was trained on.

        The result is None if the model does not search for classes by name.
        """

    def get_prequential_predictions(self) -> tuple[list[Boxes], list[Boxes]]:
        """Return the ground truth of recent examples, and the predictions from before they were trained on.

        Both lists may be empty.
        """

    def save(self, directory: Path) -> None: ...


class TwoStageModel(DetectionModel, Protocol):
    def find_own_proposals(self, image: LazyImage, detections: Boxes) -> Boxes:
        """Return for each of `detections`, which are rows of `predict`, the first-stage box it was refined from."""


class DetectorTrainer(Protocol):
    """Trains and loads the models of one detector."""

    def warm_up(self) -> None:
        """Load the pretrained weights now, so that the first prediction does not wait for them."""

    def has_pretrained_class(self, labels: Sequence[Label]) -> bool:
        """Return whether a model without any training example would detect one of `labels`."""

    def train(
        self,
        labels: Sequence[Label],
        examples: Sequence[LabeledImage],
        previous_models: Iterable[DetectionModel] = (),
        report_progress: ProgressCallback = ignore_progress,
    ) -> DetectionModel:
        """Return a model of exactly these `examples`. `previous_models`, newest first, may serve as a warm start.

        They stay unchanged; one that is already up to date is returned itself. Examples without any box train no
        weights, but they can disable a pretrained class whose detections they contradict.
        """

    def train_preliminary(
        self,
        labels: Sequence[Label],
        examples: Sequence[LabeledImage],
        report_progress: ProgressCallback = ignore_progress,
    ) -> DetectionModel:
        """Return a less accurate model in a fraction of the time, to serve until the first `train` has finished."""

    def load(self, directory: Path) -> DetectionModel: ...


def iterate_prefetched(model: DetectionModel, images: Sequence[LazyImage]) -> Iterator[LazyImage]:
    """Yield `images`, and call `model.prefetch` before the first image of each batch."""
    for index, image in enumerate(images):
        if index % model.batch_size == 0:
            model.prefetch(images[index : index + model.batch_size])
        yield image


def predict_all(
    model: DetectionModel, images: Sequence[LazyImage], stage: str, report_progress: ProgressCallback = ignore_progress
) -> list[Boxes]:
    """Return `model.predict` of each image, with batched prefetching and progress reports under `stage`."""
    steps = zip(track_progress(images, stage, report_progress), iterate_prefetched(model, images), strict=True)
    return [model.predict(image) for image, _ in steps]
