"""Loading the initial weights of torchvision's detectors."""

import numpy as np
import pytest
import safetensors.torch
import torch
from torchvision.models import detection

from boxloop_model.data.boxes import Boxes, compute_iou_matrix
from boxloop_model.data.dataset import Label
from boxloop_model.data.images import LazyImage
from boxloop_model.detectors.full.architectures import TORCHVISION_NETWORKS
from boxloop_model.detectors.full.checkpoints import load_checkpoint
from boxloop_model.detectors.full.trainer import FullTrainer
from boxloop_model.detectors.settings import DetectorSettings
from boxloop_model.errors import WeightsError
from support.images import SHAPE_LABELS, create_shapes_example
from support.random_weights import write_random_backbone

EXAMPLE = create_shapes_example(0)
COCO_CLASS_COUNT = 91  # with the background
COCO_DOG_INDEX = 18
INPUT_SIDE_PX = 128


def build_model_that_detects_only_dogs(detector_name, tmp_path):
    """Return an unmodified torchvision model with random weights in the layout of the COCO weights."""
    network_class = TORCHVISION_NETWORKS[detector_name]
    torch.manual_seed(0)
    model = network_class.build_model(COCO_CLASS_COUNT).eval()
    if detector_name == "ssd":
        model.backbone.features[0].weight.data /= 50  # SSD's inputs have the scale of 0 to 255
    else:
        backbone_path = write_random_backbone(detector_name, tmp_path / "backbone.safetensors")
        model.backbone.body.load_state_dict(safetensors.torch.load_file(backbone_path), strict=False)
        detection._utils.overwrite_eps(model, 0.0)
        model.transform.fixed_size = (INPUT_SIDE_PX, INPUT_SIDE_PX)
    biases = model.state_dict()[network_class.class_bias_name].view(network_class.biases_per_class, COCO_CLASS_COUNT)
    biases[:] = -12
    biases[:, COCO_DOG_INDEX] = 4
    if detector_name != "retinanet":  # the others have a softmax with a background class
        biases[:, 0] = 0
    return model


@pytest.mark.parametrize("detector_name", TORCHVISION_NETWORKS)
def test_coco_weights_give_the_same_boxes_as_in_torchvision(detector_name, tmp_path, monkeypatch):
    """The real files cannot be downloaded everywhere, so random weights replace them."""
    reference_model = build_model_that_detects_only_dogs(detector_name, tmp_path)
    tensors_with_legacy_names = {
        name.replace("rpn.head.conv.0.0.", "rpn.head.conv."): tensor.clone()
        for name, tensor in reference_model.state_dict().items()
    }
    coco_weights = TORCHVISION_NETWORKS[detector_name].coco_weights
    monkeypatch.setattr(type(coco_weights), "get_state_dict", lambda *_, **__: tensors_with_legacy_names)
    monkeypatch.setattr(torch.cpu, "get_capabilities", dict)  # disables bfloat16
    labels = [Label("blob"), Label("dog")]
    if detector_name == "ssd":  # only its first class layer has the biases, so its softmax needs all classes
        labels = [Label(category) for category in reversed(coco_weights.meta["categories"][1:])]
    model = FullTrainer(detector_name, DetectorSettings(device="cpu", image_size=INPUT_SIDE_PX)).train(labels, [])

    image = EXAMPLE.image.get_pixels().resize(model.metadata.size)
    with torch.no_grad():
        (reference_output,) = reference_model([torch.from_numpy(np.array(image)).permute(2, 0, 1) / 255])
    expected_xyxy_px = reference_output["boxes"][reference_output["labels"] == COCO_DOG_INDEX][:3]
    assert len(expected_xyxy_px) == 3
    predictions = model.predict(LazyImage("resized", image.size, lambda: image))
    dogs = predictions[predictions.classes == labels.index(Label("dog"))]
    assert compute_iou_matrix(Boxes.from_classes(expected_xyxy_px, [0] * 3, 1), dogs).max(axis=1).min() > 0.98


def test_unavailable_or_unsuitable_checkpoint_raises_weights_error(tmp_path, monkeypatch):
    def fail_download(*_, **__):
        raise OSError("no route")

    monkeypatch.setattr(torch.hub, "download_url_to_file", fail_download)
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    torch.save({}, tmp_path / "pickle.pth")
    write_random_backbone("ssd", tmp_path / "vgg.safetensors")
    for checkpoint, message in [
        (None, "COCO weights of retinanet could not be downloaded"),
        ("pickle.pth", "pickles are never loaded"),
        ("missing.safetensors", "no file"),
        ("vgg.safetensors", "lacks the tensor backbone.body.conv1"),
    ]:
        trainer = FullTrainer("retinanet", DetectorSettings(device="cpu", checkpoint=checkpoint))
        with pytest.raises(WeightsError, match=message):
            trainer.train(SHAPE_LABELS, [EXAMPLE])


def test_download_error_reports_its_cause(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "file"))  # fails before any request
    with pytest.raises(WeightsError, match=r"Not a directory: .*file/hub"):
        load_checkpoint("retinanet", None)
