"""How a project's outlines differ from the frozen segmenter's."""

from dataclasses import dataclass

import torch

from boxloop_model.data.outlines import Mask
from boxloop_model.detectors.segmentation.crops import resize_to_window, sample_window
from boxloop_model.detectors.segmentation.head import MAX_LOGIT, PromptedObject, RegionHead


@dataclass(frozen=True)
class Convention:
    """The defaults leave the segmenter as it is. At most one of `head` and `logit_offset` is set."""

    head: RegionHead | None = None
    logit_offset: float = 0.0
    """Added to the segmenter's logits for a box. A positive one widens every mask."""
    click_candidate: int | None = None
    """The index of the mask to take for a single click, or None for the one that the segmenter ranks first."""
    frozen_iou: float | None = None
    learned_iou: float | None = None
    """The mean IoU on held-out images with the correction in use or, if none was kept, with the best one."""

    @property
    def has_correction(self) -> bool:
        return bool(self.head or self.logit_offset)

    @torch.no_grad()
    def render_mask(self, prompted: PromptedObject) -> Mask:
        """Return the object's mask at the image's resolution."""
        window = prompted.window
        logits = sample_window(prompted.logits, window, prompted.image_size) + self.logit_offset
        if self.head:
            correction = self.head(prompted.head_input[None], torch.tensor([prompted.class_index]))[0]
            logits = logits.clamp(-MAX_LOGIT, MAX_LOGIT) + resize_to_window(correction, window)
        return Mask.from_bitmap((logits > 0).numpy(), prompted.image_size, left=window[0], top=window[1])
