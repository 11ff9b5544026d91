"""The public API for running a saved model in other programs. `boxloop_model.load` is its entry point."""

from pathlib import Path
from typing import Any, NamedTuple

from boxloop_model.data.boxes import Array
from boxloop_model.data.images import LazyImage
from boxloop_model.data.outlined_boxes import OutlinedBoxes, get_outline, rasterize_object
from boxloop_model.data.outlines import Mask, Polygon
from boxloop_model.data.postprocess import filter_detections
from boxloop_model.detectors import create_trainer
from boxloop_model.detectors.settings import DetectorSettings
from boxloop_model.utils.cache import NoCache


class Detection(NamedTuple):
    label: str
    score: float
    xyxy_px: list[float]
    """Left, top, right and bottom in pixels, after the image's EXIF orientation is applied."""


class RegionDetection(NamedTuple):
    """A detection of a model that predicts polygons, masks or rotated boxes."""

    label: str
    score: float
    xyxy_px: list[float]
    points_px: list[list[float]] | None
    """The x and y of each vertex of a polygon or a rotated box, else None."""
    segmentation: dict[str, Any]
    """The mask as COCO's compressed RLE."""

    def to_mask(self) -> Array:
        """Return a Boolean array of shape (height, width)."""
        height, width = self.segmentation["size"]
        return Mask((width, height), self.segmentation["counts"]).to_bitmap()


class LoadedModel:
    """A saved model. `labels` lists the names of its classes."""

    def __init__(self, directory: Path, device: str) -> None:
        self._model = create_trainer(DetectorSettings(device=device), NoCache()).load(directory)
        self.labels = [label.name for label in self._model.labels]

    def predict(self, image: str | Path, threshold: float | None = None) -> list[Detection] | list[RegionDetection]:
        """Return the detections in the image file that an annotator would see, by descending score.

        `threshold` is the minimum score for all classes. By default, each class has the model's own threshold.
        """
        candidates = self._model.predict(LazyImage.from_file(Path(image)))
        boxes = filter_detections(candidates, self._model.thresholds if threshold is None else threshold)
        rows = zip(boxes.classes.tolist(), boxes.confidences.tolist(), boxes.xyxy_px.tolist(), strict=True)
        detections = [Detection(self.labels[class_index], score, xyxy_px) for class_index, score, xyxy_px in rows]
        if isinstance(boxes, OutlinedBoxes):
            return [_add_region(detection, boxes, index) for index, detection in enumerate(detections)]
        return detections


def _add_region(detection: Detection, boxes: OutlinedBoxes, index: int) -> RegionDetection:
    outline = get_outline(boxes, index)
    points_px = outline.to_pixels(boxes.image_size).tolist() if isinstance(outline, Polygon) else None
    return RegionDetection(*detection, points_px, rasterize_object(boxes, index, boxes.image_size).to_rle())
