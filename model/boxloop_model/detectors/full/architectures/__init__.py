"""The `Network` implementations of the full detectors, by detector name."""

from boxloop_model.detectors.full.architectures.anchor_based import AnchorBasedNetwork
from boxloop_model.detectors.full.architectures.faster_rcnn import FasterRcnn
from boxloop_model.detectors.full.architectures.retinanet import RetinaNet
from boxloop_model.detectors.full.architectures.ssd import Ssd
from boxloop_model.detectors.full.network import Network

TORCHVISION_NETWORKS: dict[str, type[AnchorBasedNetwork]] = {
    "faster-rcnn": FasterRcnn,
    "retinanet": RetinaNet,
    "ssd": Ssd,
}


def get_network_class(detector_name: str) -> type[Network]:
    """Return the architecture of a full detector. Any name but torchvision's is a transformers model."""
    if detector_name in TORCHVISION_NETWORKS:
        return TORCHVISION_NETWORKS[detector_name]
    from boxloop_model.detectors.full.architectures.transformers_models import TransformersNetwork

    return TransformersNetwork
