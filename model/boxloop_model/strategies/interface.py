"""The public interface of query strategies. Derive from ScoringStrategy or from Strategy to add one."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
from pydantic import BaseModel, BeforeValidator, Field

from boxloop_model.data.boxes import Array, Boxes
from boxloop_model.data.dataset import Label, LabeledImage
from boxloop_model.data.images import LazyImage
from boxloop_model.interfaces import DetectionModel

MIN_DETECTION_CONFIDENCE = 0.05  # the default of torchvision's detectors, which the CALD paper's comparison used

AcquisitionFeatures = dict[str, Array]
"""Named NumPy arrays that a strategy computes for one image. The strategy chooses the names, shapes and dtypes."""

Augmentation = Literal["flip", "cutout", "downsize", "rotation"]


def _split_names(value: Any) -> Any:
    return [name.strip().lower() for name in value.split(",")] if isinstance(value, str) else value


class StrategySettings(BaseModel):
    """Each field name is also an environment variable: `cald_beta` is BOXLOOP_CALD_BETA."""

    cald_beta: float = Field(default=1.3, ge=0, le=2)
    """The consistency at which CALD considers a box most informative."""
    cald_expansion: float = Field(default=0.2, ge=0, le=100)
    """The fraction of a batch by which CALD's first stage selects more images than the second stage keeps."""
    cald_stage_two: bool = True
    """Whether CALD's second stage, class balancing, runs."""
    cald_augmentations: Annotated[tuple[Augmentation, ...], BeforeValidator(_split_names), Field(min_length=1)] = (
        "flip",
        "cutout",
        "downsize",
        "rotation",
    )
    """A sequence or a comma-separated string."""


class Reason(NamedTuple):
    """The dashboard's explanation of why an image is in the queue."""

    text: str
    measure: str | None = None
    """The name of `value`, such as "entropy"."""
    value: float | None = None


@dataclass(frozen=True)
class ScoredOrder(Iterator[int]):
    """A result of `Strategy.order` with a score for every image, for scores that depend on the other images."""

    indices: Iterator[int]
    measure: str
    """The name of the scores, such as "gain"."""
    scores: Array
    """Shape (unlabeled images,). Higher is better."""

    def __next__(self) -> int:
        return next(self.indices)


class Strategy(ABC):
    """Ranks unlabeled images in two steps.

    1. `assess` runs the model on one unlabeled image and returns its acquisition features. This is the expensive
       step. Its results are stored, so it can be interrupted, resumed and shared among worker processes.
    2. `order` ranks all images from those features, without the model. `recall` gives it features of the labeled
       images too.

    A subclass must define `assess` and `order`. The steps may run in different processes, so `order` must not depend
    on attributes that `assess` has set. In a live project, it can get features from several model versions at once.

    All arguments are passed by position. Those that several methods share are:

    - `model`, the current DetectionModel. `model.predict(image)` returns `Boxes` by descending confidence, weak
      candidates included. `model.labels` lists the classes, each with a `name`.
    - `image`, a LazyImage. `image.size` is (width, height) in pixels, `image.key` identifies its content, and
      `image.get_pixels()` decodes it to an RGB Pillow image.

    `Boxes` has one row per box in each of these NumPy arrays:

    - `xyxy_px`, shape (boxes, 4): left, top, right and bottom in pixels of the image.
    - `class_scores`, shape (boxes, classes): scores from 0 to 1 in the order of `model.labels`, without a background.
    - `classes` and `confidences`, shape (boxes,): the index and the value of the highest class score.
    - `presence`, shape (boxes,): the sum of the class scores, which estimates the probability of any object.
    """

    starts_untrained = False
    """Whether the strategy can use a model that detects nothing yet. If not, the order is random until one does."""
    needs_representative_pool = False
    """If true, the candidates of a large project stay a random sample, and are not selected by their likely score."""
    reason = "Chosen by the strategy"
    """The text that `explain` returns by default."""

    def __init__(self, settings: StrategySettings | None = None) -> None:
        self.settings = settings or StrategySettings()

    @abstractmethod
    def assess(self, model: DetectionModel, image: LazyImage) -> AcquisitionFeatures:
        """Return the arrays that `order` needs for one unlabeled image. They are stored, so they should be small."""

    def assess_batch(self, model: DetectionModel, images: Sequence[LazyImage]) -> list[AcquisitionFeatures]:
        """Return the result of `assess` for each of about `model.batch_size` images. This is what the loop calls."""
        model.prefetch(images)
        return [self.assess(model, image) for image in images]

    def recall(self, model: DetectionModel, example: LabeledImage) -> AcquisitionFeatures:
        """Return the arrays that `order` needs for one labeled image. By default there are none.

        `example.image` is the LazyImage, and `example.boxes` is the ground truth, with one-hot class scores.
        """
        return {}

    def recall_all(self, model: DetectionModel, examples: Sequence[LabeledImage]) -> list[AcquisitionFeatures]:
        """Return the result of `recall` for each labeled image. The loop calls this before each ranking."""
        return [self.recall(model, example) for example in examples]

    @abstractmethod
    def order(
        self, unlabeled: Sequence[AcquisitionFeatures], labeled: Sequence[AcquisitionFeatures], batch_size: int
    ) -> Iterable[int]:
        """Return indices into `unlabeled`, starting with the image that should be labeled first.

        `unlabeled` has the results of `assess` in random order, and is never empty. `labeled` has the results of
        `recall_all`, and may be empty. `batch_size` is the number of images to select together, for methods that
        select in batches. Only as many indices are consumed as fill the queue, so a generator saves work.

        An image's listed score is the `value` from `explain`, unless the result is a ScoredOrder.
        """

    def explain(
        self, features: AcquisitionFeatures, labeled: Sequence[AcquisitionFeatures], labels: Sequence[Label]
    ) -> Reason:
        """Return the dashboard's explanation for a queued image, for which `assess` has returned `features`.

        `labeled` is the same as for `order`, and `labels` is `model.labels`.
        """
        return Reason(self.reason)


class ScoringStrategy(Strategy):
    """A strategy that scores each image independently and sorts by descending score.

    A subclass defines only `score`. This one ranks first the image with the highest expected number of objects:

        class MostBoxes(ScoringStrategy):
            def score(self, model, image):
                return float(model.predict(image).presence.sum())

    Strategy describes `model`, `image` and the predicted boxes.
    """

    measure: str | None = "score"
    """The name under which the dashboard shows the score."""
    offset = 0.0
    """A constant that is added to the displayed score. It does not affect the order."""

    @abstractmethod
    def score(self, model: DetectionModel, image: LazyImage) -> float:
        """Return the priority of an unlabeled image. The highest is labeled first, and ties are in random order."""

    def assess(self, model: DetectionModel, image: LazyImage) -> AcquisitionFeatures:
        return {"score": np.array([self.score(model, image)], np.float64)}

    def order(
        self, unlabeled: Sequence[AcquisitionFeatures], labeled: Sequence[AcquisitionFeatures], batch_size: int
    ) -> list[int]:
        return np.argsort([-features["score"].item() for features in unlabeled], kind="stable").tolist()

    def explain(
        self, features: AcquisitionFeatures, labeled: Sequence[AcquisitionFeatures], labels: Sequence[Label]
    ) -> Reason:
        return Reason(self.reason, self.measure, self.offset + features["score"].item())


def predict_detections(model: DetectionModel, image: LazyImage) -> Boxes:
    """Return the predicted boxes whose confidence is at least MIN_DETECTION_CONFIDENCE."""
    candidates = model.predict(image)
    return candidates[candidates.confidences >= MIN_DETECTION_CONFIDENCE]
