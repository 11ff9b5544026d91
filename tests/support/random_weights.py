"""Random weights and generated images, for tests and benchmarks that run without network access."""

from pathlib import Path

import safetensors.torch
import torch
import torchvision
from PIL import Image
from torchvision.models import vgg
from torchvision.transforms.functional import normalize, to_tensor

from boxloop.cli.demo.samples import generate_sample_image
from boxloop_model.data.dataset import LabeledImage
from boxloop_model.data.images import LazyImage


def write_shape_images(seeds, directory: Path, size=(640, 480)):
    """Write one JPEG file per seed, and return the labeled images."""
    directory.mkdir(parents=True, exist_ok=True)
    examples = []
    for seed in seeds:
        image, boxes = generate_sample_image(seed)
        path = directory / f"{seed}.jpg"
        image.resize(size, Image.Resampling.BILINEAR).save(path, quality=90)
        examples.append(LabeledImage(LazyImage.from_file(path), boxes.resize(image.size, size)))
    return examples


def write_random_backbone(detector_name, path: Path):
    """Write a backbone checkpoint for a torchvision detector, and return its path as a string."""
    torch.manual_seed(0)
    network = _create_random_vgg() if detector_name == "ssd" else _create_random_resnet()
    safetensors.torch.save_file(network.state_dict(), path)
    return str(path)


def _create_random_vgg():
    features = vgg.make_layers(vgg.cfgs["D"])
    for layer in features:
        if isinstance(layer, torch.nn.Conv2d):
            torch.nn.init.kaiming_normal_(layer.weight)
    return torch.nn.ModuleDict({"features": features})


def _create_random_resnet():
    """The batch normalization statistics come from a few images, so that the network trains with them frozen."""
    network = torchvision.models.resnet50()
    for name, layer in network.named_modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = None
            torch.nn.init.constant_(layer.weight, 0.2 if name.endswith("bn3") else 1)
    images = [to_tensor(generate_sample_image(seed)[0].reduce(4)) for seed in range(8)]
    with torch.no_grad():
        network(normalize(torch.stack(images), [0.45] * 3, [0.225] * 3))
    return network


def write_random_detr(directory: Path, **options):
    from transformers import DetrConfig, DetrForObjectDetection

    torch.manual_seed(0)
    DetrForObjectDetection(DetrConfig(num_labels=91, **options)).save_pretrained(directory)
    return str(directory)


def write_random_dinov2(directory: Path):
    from transformers import Dinov2Config, Dinov2Model

    torch.manual_seed(0)
    config = Dinov2Config(hidden_size=384, num_attention_heads=6, image_size=518, patch_size=14)
    Dinov2Model(config).save_pretrained(directory)
    return str(directory)
