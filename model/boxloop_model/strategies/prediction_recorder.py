"""Keeps the predictions that a strategy makes, so that an image's confidence costs no second forward pass."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from boxloop_model.data.boxes import Boxes
from boxloop_model.data.images import LazyImage
from boxloop_model.interfaces import DetectionModel

if TYPE_CHECKING:
    from boxloop_model.data.box_batch import BoxBatch


class PredictionRecorder:
    """A proxy of `model` that predicts each of `images` at most once. Other attributes are those of `model`."""

    def __init__(self, model: DetectionModel, images: Sequence[LazyImage]) -> None:
        self._model = model
        self._keys = {image.key for image in images}
        self._boxes_by_key: dict[str, Boxes] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def has_prediction(self, image: LazyImage) -> bool:
        return image.key in self._boxes_by_key

    def predict(self, image: LazyImage) -> Boxes:
        if image.key not in self._keys:
            return self._model.predict(image)
        if image.key not in self._boxes_by_key:
            self._boxes_by_key[image.key] = self._model.predict(image)
        return self._boxes_by_key[image.key]

    def predict_batch(self, images: Sequence[LazyImage]) -> BoxBatch:
        batch = self._model.predict_batch(images)
        for image, boxes in zip(images, batch.to_box_list(), strict=True):
            if image.key in self._keys:
                self._boxes_by_key[image.key] = boxes
        return batch
