"""A model's pre-annotations as boxes, for comparing them with a project's annotations or exporting them."""

from dataclasses import dataclass, replace

from boxloop.label_studio.label_config import ImageSource, LabelConfig
from boxloop.label_studio.results.regions import get_bindings
from boxloop.services.preannotation import resolve_thresholds
from boxloop_model.data.boxes import Boxes
from boxloop_model.data.class_alignment import find_class_indices, merge_labels, reindex_boxes
from boxloop_model.data.images import LazyImage
from boxloop_model.data.postprocess import filter_detections
from boxloop_model.interfaces import DetectionModel


@dataclass(frozen=True)
class BoxPreannotator:
    model: DetectionModel
    config: LabelConfig
    threshold: float | None
    """The project's or the server's setting, or None for the learned thresholds."""

    def predict(self, source: ImageSource, image: LazyImage) -> Boxes:
        """Return the boxes that an annotator would see, by descending confidence, with the config's class indices."""
        model = self.model
        bindings = get_bindings(model.labels, self.config, source)
        thresholds = resolve_thresholds(model, bindings, self.threshold)
        boxes = filter_detections(model.predict(image), thresholds).clip_to(image.size)
        labels = merge_labels(self.config.labels, model.labels)
        boxes = reindex_boxes(boxes, find_class_indices(model.labels, labels), len(labels))
        return replace(boxes, class_scores=boxes.class_scores[:, : len(self.config.labels)])
