"""An open-vocabulary model as an exportable graph."""

from torch import Tensor

from boxloop_model.data.box_batch import BoxBatch
from boxloop_model.detectors.open_vocabulary.model import OpenVocabularyModel
from boxloop_model.export.detector_graph import DetectorGraph
from boxloop_model.features.open_vocabulary import PatchEncoder


class OpenVocabularyGraph(DetectorGraph):
    """A copy of OWL-ViT's image encoder on the CPU, and the model's heads. The phrases are already encoded."""

    def __init__(self, model: OpenVocabularyModel) -> None:
        encoder = PatchEncoder(model.patch_store.weights)
        super().__init__(interpolation_mode="bicubic", fixed_input_size=(encoder.input_side_px, encoder.input_side_px))
        self.encoder = encoder
        self.heads = model.heads

    def forward(self, pixels: Tensor, original_pixels: Tensor) -> BoxBatch:
        boxes = self.heads(self.encoder(pixels))
        return BoxBatch(boxes.xyxy_px * self.encoder.input_side_px, boxes.class_scores)

    def predict_normalized(self, original_pixels: Tensor) -> BoxBatch:
        """Return the candidates of an image of any size, with coordinates as fractions of that size."""
        side_px = self.encoder.input_side_px
        boxes: BoxBatch = self.heads(self.encoder(self.resize_pixels(original_pixels, (side_px, side_px))))
        return boxes
