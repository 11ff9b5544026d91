"""The AP of each full detector after training on 30 real images, at an input size that a CPU can train."""

import argparse

from boxloop_model.detectors import create_trainer
from boxloop_model.detectors.settings import DetectorSettings
from common import FEATURE_CACHE, CpuTimer, evaluate_model, load_split, print_row

CHECKPOINTS = {
    "retinanet": "timm/resnet50.tv_in1k",
    "facebook/detr-resnet-50": None,
    "ssd": "timm/vgg16.tv_in1k",
    "faster-rcnn": "timm/resnet50.tv_in1k",
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("detectors", nargs="*", default=list(CHECKPOINTS))
    parser.add_argument("--data-set", default="bccd")
    parser.add_argument("--image-size", type=int, default=192)
    parser.add_argument("--effort", type=float, default=0.4)
    options = parser.parse_args()
    train_set = load_split(options.data_set, "pool-30")
    test_set = load_split(options.data_set, "test-70")
    print_row("Detector", "Starts from", "AP", "AP50", "CPU seconds")
    for name in options.detectors:
        settings = DetectorSettings(
            detector=name, checkpoint=CHECKPOINTS.get(name), image_size=options.image_size, effort=options.effort
        )
        with CpuTimer().measure() as timer:
            model = create_trainer(settings, FEATURE_CACHE).train(train_set.labels, train_set.examples)
        scores = evaluate_model(model, test_set.examples)
        source = model.metadata.checkpoint_source
        print_row(name, source, f"{scores.ap:.1f}", f"{scores.ap50:.1f}", f"{timer.seconds:.0f}")


if __name__ == "__main__":
    main()
