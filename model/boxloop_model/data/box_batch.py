"""Box geometry on padded tensors. Shapes never depend on values, so nothing waits for a GPU and all exports to ONNX."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from boxloop_model.data.boxes import Boxes, Size

NMS_ITERATION_COUNT = 12
"""NMS is exact unless more boxes than this form a chain in which each would suppress the next."""


@dataclass(frozen=True)
class BoxBatch:
    """The boxes of several images by descending confidence, padded with rows whose scores are 0."""

    xyxy_px: Tensor
    """Shape (images, boxes, 4)."""
    class_scores: Tensor
    """Shape (images, boxes, classes)."""

    @classmethod
    def from_boxes(cls, boxes_by_image: Sequence[Boxes], device: torch.device | None = None) -> BoxBatch:
        row_count = max(1, *map(len, boxes_by_image))
        tables = []
        for boxes in boxes_by_image:
            table = np.hstack([boxes.xyxy_px, boxes.class_scores])
            tables.append(np.pad(table, ((0, row_count - len(boxes)), (0, 0))))
        batch = torch.from_numpy(np.stack(tables)).to(device, torch.float32, non_blocking=True)
        return cls(batch[..., :4], batch[..., 4:])

    @classmethod
    def join(cls, parts: Sequence[BoxBatch]) -> BoxBatch:
        """Concatenate batches of the same images along the box axis."""
        xyxy_px = torch.cat([part.xyxy_px for part in parts], dim=1)
        class_scores = torch.cat([part.class_scores for part in parts], dim=1)
        return cls(xyxy_px, class_scores)

    @classmethod
    def concatenate(cls, parts: Sequence[BoxBatch]) -> BoxBatch:
        """Concatenate batches along the image axis, and pad them to the largest box count."""
        row_count = max(part.xyxy_px.shape[1] for part in parts)

        def pad_rows(rows: Tensor) -> Tensor:
            return functional.pad(rows, (0, 0, 0, row_count - rows.shape[1]))

        xyxy_px = torch.cat([pad_rows(part.xyxy_px) for part in parts])
        class_scores = torch.cat([pad_rows(part.class_scores) for part in parts])
        return cls(xyxy_px, class_scores)

    @property
    def confidences(self) -> Tensor:
        """The score of each box's top class, shape (images, boxes)."""
        return self.class_scores.amax(-1)

    @property
    def objectness(self) -> Tensor:
        """The sum of each box's class scores, shape (images, boxes)."""
        return self.class_scores.sum(-1)

    def scale_scores(self, factors: Tensor | float) -> BoxBatch:
        """Multiply the scores by `factors`, which must broadcast to (images, boxes, classes)."""
        return BoxBatch(self.xyxy_px, self.class_scores * factors)

    def scale_coordinates(self, factors: Tensor) -> BoxBatch:
        """Multiply the coordinates by `factors`, which must broadcast to (images, boxes, 4)."""
        return BoxBatch(self.xyxy_px * factors, self.class_scores)

    def select_images(self, indices: Tensor) -> BoxBatch:
        return BoxBatch(self.xyxy_px.index_select(0, indices), self.class_scores.index_select(0, indices))

    def mask_boxes(self, is_kept: Tensor) -> BoxBatch:
        """Turn boxes into padding where the mask `is_kept`, of shape (images, boxes), is False."""
        return self.scale_scores(is_kept[..., None])

    def select_top_k(self, count: int) -> BoxBatch:
        """Return the `count` most confident boxes of each image, by descending confidence."""
        indices = self.confidences.topk(min(count, self.xyxy_px.shape[1])).indices
        return BoxBatch(gather_rows(self.xyxy_px, indices), gather_rows(self.class_scores, indices))

    def clip_to(self, limits_xyxy: Tensor) -> BoxBatch:
        """Clip the coordinates to between 0 and `limits_xyxy`. A box that is left without an area becomes padding."""
        xyxy_px = self.xyxy_px.clamp(min=0).minimum(limits_xyxy)
        has_area = (xyxy_px[..., 2:] - xyxy_px[..., :2]).amin(-1) > 0
        return BoxBatch(xyxy_px, self.class_scores).mask_boxes(has_area)

    def to_box_list(self) -> list[Boxes]:
        """Return the boxes of each image on the CPU, without the padding."""
        arrays = zip(self.xyxy_px.cpu().numpy(), self.class_scores.cpu().numpy(), strict=True)
        return [Boxes(xyxy_px, class_scores)[class_scores.any(axis=1)] for xyxy_px, class_scores in arrays]


def create_constant(values: Sequence[Any], device: torch.device) -> Tensor:
    """Return `values` as a tensor on `device`. Unlike `torch.tensor(values, device=device)`, it waits for no kernel."""
    return torch.tensor(values).to(device, non_blocking=True)


def create_whwh(size: Size, device: torch.device) -> Tensor:
    """Return the width, height, width and height: the upper limits of xyxy coordinates."""
    return create_constant([*size, *size], device).float()


def gather_rows(rows: Tensor, indices: Tensor) -> Tensor:
    """Select from `rows` (images, n, columns) by `indices` (images, k). Return the shape (images, k, columns)."""
    return rows.gather(1, indices[..., None].expand(-1, -1, rows.shape[-1]))


def compute_areas(xyxy: Tensor) -> Tensor:
    return (xyxy[..., 2] - xyxy[..., 0]) * (xyxy[..., 3] - xyxy[..., 1])


def compute_intersections(first: Tensor, second: Tensor) -> Tensor:
    """Return the pairwise intersection areas of boxes (..., n, 4) and (..., m, 4), shape (..., n, m)."""
    rows = first[..., :, None, :]
    columns = second[..., None, :, :]
    width = rows[..., 2].minimum(columns[..., 2]) - rows[..., 0].maximum(columns[..., 0])
    height = rows[..., 3].minimum(columns[..., 3]) - rows[..., 1].maximum(columns[..., 1])
    return width.relu() * height.relu()


def compute_ious(first: Tensor, second: Tensor) -> Tensor:
    """Return the pairwise intersection over union of boxes (..., n, 4) and (..., m, 4), shape (..., n, m)."""
    intersections = compute_intersections(first, second)
    unions = compute_areas(first)[..., :, None] + compute_areas(second)[..., None, :] - intersections
    return intersections / unions.clamp(min=1e-9)


def compute_nms_mask(overlap_matrix: Tensor) -> Tensor:
    """Return the mask (..., boxes) that greedy non-maximum suppression keeps of boxes sorted by descending score.

    `overlap_matrix` has the shape (..., boxes, boxes), and is True where two boxes are duplicates. The mask is the
    fixed point of the rule that a box is kept unless a kept box with a higher score is its duplicate.
    """
    suppression_matrix = overlap_matrix.float().triu(1)
    is_kept = torch.ones_like(suppression_matrix[..., :1, :])
    for _ in range(NMS_ITERATION_COUNT):
        is_kept = (is_kept @ suppression_matrix == 0).float()
    return is_kept[..., 0, :] > 0
