"""The transformers architectures with constraints on the input size, as tiny models with random weights."""

from copy import deepcopy
from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForObjectDetection

from boxloop_model.detectors import create_trainer
from boxloop_model.detectors.full import training
from boxloop_model.detectors.full.network import Target
from boxloop_model.detectors.settings import DetectorSettings
from boxloop_model.errors import TrainingError, WeightsError
from boxloop_model.utils.cache import NoCache
from support.images import SHAPE_LABELS, create_shapes_example

VIT = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 14}
DECODER = {"d_model": 32, "decoder_layers": 2, "decoder_ffn_dim": 32, "num_queries": 20}
VIT_DETR = DECODER | {"group_detr": 2, "decoder_self_attention_heads": 2, "decoder_cross_attention_heads": 2}
RESNET = {"model_type": "rt_detr_resnet", "embedding_size": 8, "hidden_sizes": [8, 16, 16, 16], "depths": [1] * 4}
HYBRID_DETR = DECODER | {
    "backbone_config": RESNET | {"out_indices": [2, 3, 4]},
    "encoder_in_channels": [16] * 3,
    "encoder_hidden_dim": 32,
    "encoder_ffn_dim": 32,
    "decoder_in_channels": [32] * 3,
    "num_denoising": 10,
    "anchor_image_size": [640, 640],
    "eval_size": 640,
}
CONFIGS = {
    "lw_detr": VIT_DETR
    | {
        "backbone_config": VIT | {"model_type": "lw_detr_vit", "window_block_indices": [0], "out_indices": [1, 2]},
        "projector_scale_factors": [2.0, 0.5],
    },
    "rf_detr": VIT_DETR
    | {"backbone_config": VIT | {"model_type": "rf_detr_dinov2", "num_windows": 2, "out_indices": [1, 2]}},
    "d_fine": HYBRID_DETR,
    "rt_detr": HYBRID_DETR,
    "rt_detr_v2": HYBRID_DETR,
    "yolos": VIT | {"patch_size": 16, "image_size": [64, 64], "intermediate_size": 32, "num_detection_tokens": 20},
}
EXAMPLE = create_shapes_example(0)  # 640 × 480 pixels


def save_checkpoint(model_type, directory, **overrides):
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, **deepcopy(CONFIGS[model_type] | overrides), num_labels=5)
    AutoModelForObjectDetection.from_config(config).save_pretrained(directory)
    return directory


def create_tiny_trainer(checkpoint="auto"):
    return create_trainer(DetectorSettings(detector=str(checkpoint), device="cpu", image_size=150), NoCache())


@pytest.mark.parametrize(
    ("model_type", "expected_size"),
    [
        ("lw_detr", (168, 112)),
        ("rf_detr", (140, 140)),
        ("d_fine", (160, 128)),
        ("rt_detr", (160, 128)),
        ("rt_detr_v2", (160, 128)),
        ("yolos", (160, 128)),
    ],
)
def test_architecture_trains_predicts_saves_and_loads(model_type, expected_size, tmp_path, monkeypatch):
    monkeypatch.setattr(training, "MIN_TRAINING_STEP_COUNT", 2)
    monkeypatch.setattr(training, "MAX_SAMPLE_COUNT", 1)
    trainer = create_tiny_trainer(save_checkpoint(model_type, tmp_path / "checkpoint"))
    model = trainer.train(SHAPE_LABELS, [EXAMPLE, replace(EXAMPLE, boxes=EXAMPLE.boxes[:0])])
    assert model.metadata.size == expected_size
    assert model.metadata.transformers_config.get("eval_size") is None
    model.save(tmp_path / "model")
    loaded = create_tiny_trainer().load(tmp_path / "model")
    before = model.predict(EXAMPLE.image)
    after = loaded.predict(EXAMPLE.image)
    assert len(before)
    assert np.array_equal(before.xyxy_px, after.xyxy_px)
    assert np.array_equal(before.class_scores, after.class_scores)
    image_embedding, box_embeddings = loaded.compute_embeddings(EXAMPLE.image, after[:1])
    assert image_embedding.shape == (32,)
    assert box_embeddings.shape == (1, 32)

    # No class layer, including the auxiliary ones, has a gradient for an unannotated class.
    network = loaded.network.train().requires_grad_(True)
    target = Target(torch.tensor([[10.0, 10, 60, 60]]), torch.tensor([0]), frozenset({2}))
    network.compute_loss(torch.randn(2, 3, *expected_size[::-1]), [target, target]).backward()
    biases = [weight for name, weight in network.named_parameters() if name.endswith("bias") and "bbox" not in name]
    gradients = torch.stack([bias.grad[:3] for bias in biases if len(bias) in (3, 4) and bias.grad is not None])
    assert gradients[:, 1].any()
    assert not gradients[:, 2].any()


def test_input_with_fewer_tokens_than_queries_raises_training_error(tmp_path):
    trainer = create_tiny_trainer(save_checkpoint("rf_detr", tmp_path / "checkpoint", num_queries=300))
    with pytest.raises(TrainingError, match=r"140×140 pixels \(RuntimeError: .*BOXLOOP_IMAGE_SIZE"):
        trainer.train(SHAPE_LABELS, [EXAMPLE])


@pytest.mark.parametrize("content", ["{", "[]", '{"image_mean": "red", "image_std": [1, 1, 1]}'])
def test_malformed_preprocessor_config_raises_weights_error(content, tmp_path):
    checkpoint = save_checkpoint("yolos", tmp_path / "checkpoint")
    (checkpoint / "preprocessor_config.json").write_text(content)
    with pytest.raises(WeightsError, match=r"preprocessor_config\.json is not a valid configuration"):
        create_tiny_trainer(checkpoint).train(SHAPE_LABELS, [])
