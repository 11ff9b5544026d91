"""The steps that surround every detector in an exported graph: resizing, thresholds and duplicate removal."""

import torch
from torch import Tensor, nn

from boxloop_model.data.box_batch import BoxBatch, compute_areas, compute_intersections, compute_ious, compute_nms_mask
from boxloop_model.data.postprocess import find_duplicates
from boxloop_model.export.detector_graph import DetectorGraph
from boxloop_model.features.tiling import INPUT_MULTIPLE_PX

OUTPUT_NAMES = ["boxes", "scores", "classes"]


class InferenceGraph(nn.Module):
    def __init__(self, detector: DetectorGraph, thresholds: Tensor) -> None:
        """`thresholds` holds the score threshold of each class."""
        super().__init__()
        self.detector = detector
        self.thresholds = thresholds

    def forward(self, image: Tensor, blocks: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return `OUTPUT_NAMES`: xyxy boxes in the pixels of `image`, their confidences and their class indices.

        `image` is uint8 RGB, shape (height, width, 3). `detector_graph.SIZE_INPUT` explains `blocks`.
        """
        if self.detector.fixed_input_size is None:
            input_width = INPUT_MULTIPLE_PX * blocks.shape[1]
            input_height = INPUT_MULTIPLE_PX * blocks.shape[0]
        else:
            input_width, input_height = self.detector.fixed_input_size
        original_pixels = image.permute(2, 0, 1)[None].float()
        pixels = self.detector.resize_pixels(original_pixels, (input_width, input_height))
        candidates = self.detector(pixels, original_pixels)
        classes = candidates.class_scores.argmax(-1)
        kept_indices = self._filter_detections(candidates, classes)[0].nonzero()[:, 0]

        xyxy_normalized = candidates.xyxy_px[0, kept_indices] / torch.tensor([input_width, input_height] * 2)
        image_whwh = (image.shape[1], image.shape[0]) * 2
        xyxy_px = torch.stack([xyxy_normalized[:, index] * side for index, side in enumerate(image_whwh)], dim=1)
        return xyxy_px, candidates.confidences[0, kept_indices], classes[0, kept_indices]

    def _filter_detections(self, candidates: BoxBatch, classes: Tensor) -> Tensor:
        """Return the mask of the boxes that `postprocess.filter_detections` would keep, shape (1, boxes)."""
        is_confident = (candidates.confidences >= self.thresholds[classes]) & (candidates.confidences > 0)
        xyxy_px = candidates.xyxy_px
        areas = compute_areas(xyxy_px)
        smaller_areas = areas[:, None].minimum(areas[..., None]).clamp(min=1e-9)
        containment = compute_intersections(xyxy_px, xyxy_px) / smaller_areas
        is_same_class = classes[:, None] == classes[..., None]
        is_duplicate = find_duplicates(compute_ious(xyxy_px, xyxy_px), containment, is_same_class)
        return is_confident & compute_nms_mask(is_duplicate & is_confident[..., None])
