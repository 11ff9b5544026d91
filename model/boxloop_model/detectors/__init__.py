"""The detectors, which train and load detection models. Importing this package does not import torch.

- The quick detector (`quick/`) trains small heads on the cached features of frozen backbones. Where it
  helps, its ensemble includes the open-vocabulary detector.
- The open-vocabulary detector (`open_vocabulary/`) finds objects by their names, and fits linear heads.
- The compact detector (`compact/`) is a small real-time network, which can also learn from another model.
- A full detector (`full/`) fine-tunes a torchvision or transformers network end to end.
- `auto` is the quick detector. With a GPU and enough images, it also trains a full one as a challenger.

`segmentation/` turns the boxes of any of them into polygons, masks or rotated boxes.
"""

from typing import TYPE_CHECKING

from boxloop_model.detectors.settings import DetectorSettings
from boxloop_model.interfaces import DetectionModel
from boxloop_model.utils.cache import Cache

if TYPE_CHECKING:
    from boxloop_model.detectors.auto import AutoTrainer


def create_trainer(settings: DetectorSettings, cache: Cache) -> AutoTrainer:
    """Return a trainer for `settings.detector`, which also loads saved models of any other detector."""
    from boxloop_model.detectors.auto import AutoTrainer

    return AutoTrainer(settings, cache)


def select_ranking_model(model: DetectionModel) -> DetectionModel:
    """Return the form of `model` that assesses the pool. Its open-vocabulary member gives no boxes."""
    from boxloop_model.detectors.quick.model import QuickModel
    from boxloop_model.detectors.quick.tuning import create_ranking_model
    from boxloop_model.detectors.segmentation.model import get_detector

    model = get_detector(model)
    return create_ranking_model(model) if isinstance(model, QuickModel) and model.open_vocabulary else model
