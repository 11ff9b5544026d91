"""The cache's byte formats for one input's pixels, feature maps and proposals.

Tensors are quantized to 8 bits, serialized with safetensors and compressed with Zstandard. Their keys are stored.
"""

import io
from compression import zstd

import safetensors.torch
import torch
from PIL import Image
from torch import Tensor

from boxloop_model.features.factorization import MAP_RANKS, Factorization
from boxloop_model.features.types import FeatureMap, Proposals

# With the proposals, one input takes at most 400 KB.
MAX_MAP_BYTES = 305_000
MAX_PIXEL_BYTES = 68_000
INITIAL_STEP_FACTOR = 1.35
"""The quantization step as a multiple of the weakest component's RMS. Finer steps would be lost in the truncation."""
STEP_FACTOR_GROWTH = 1.15
"""The factor by which the step grows while the maps exceed `MAX_MAP_BYTES`."""


def pack_pixels(image: Image.Image) -> bytes:
    """Encode `image` as a JPEG at the highest quality that fits in `MAX_PIXEL_BYTES`, or else at the lowest.

    The pixels are cached with the features, so that a cached prediction never needs the original image.
    """
    for quality in range(90, 0, -10):
        jpeg = io.BytesIO()
        image.save(jpeg, "JPEG", quality=quality)
        if jpeg.tell() <= MAX_PIXEL_BYTES:
            break
    return jpeg.getvalue()


def pack_maps(factorizations: dict[str, Factorization]) -> bytes:
    """Quantize and compress one input's maps to at most `MAX_MAP_BYTES`."""
    step_factor = INITIAL_STEP_FACTOR
    while True:
        tensors: dict[str, Tensor] = {}
        for name, factorization in factorizations.items():
            tensors |= _quantize_map(name, factorization, step_factor)
        packed = _compress_tensors(tensors)
        if len(packed) <= MAX_MAP_BYTES:
            return packed
        step_factor *= STEP_FACTOR_GROWTH


def unpack_maps(packed: bytes) -> dict[str, FeatureMap]:
    tensors = _decompress_tensors(packed)
    return {
        name: FeatureMap(
            codes=tensors[f"{name}.codes"].permute(1, 2, 0).contiguous(),
            steps=tensors[f"{name}.codes.steps"],
            basis=_dequantize_rows(f"{name}.basis", tensors),
            mean=tensors[f"{name}.mean"].float(),
        )
        for name in MAP_RANKS
    }


def pack_proposals(proposals: Proposals) -> bytes:
    queries = proposals.queries
    return _compress_tensors(
        {
            "xyxy_px": proposals.xyxy_px,
            "probability_roots": (proposals.class_probabilities.sqrt() * 255).round().to(torch.uint8),
            **_quantize_rows("queries", queries, min_steps=queries.std(dim=1) / 8),
        }
    )


def unpack_proposals(packed: bytes) -> Proposals:
    tensors = _decompress_tensors(packed)
    return Proposals(
        xyxy_px=tensors["xyxy_px"],
        class_probabilities=(tensors["probability_roots"] / 255).square(),
        queries=_dequantize_rows("queries", tensors),
    )


def _quantize_map(name: str, factorization: Factorization, step_factor: float) -> dict[str, Tensor]:
    coefficients, basis, mean = factorization
    component_rms = coefficients.flatten(0, 1).square().mean(0).sqrt().clamp(min=1e-6)
    step = component_rms.min() * step_factor
    cell_count = coefficients[..., 0].numel()
    return {
        **_quantize_rows(f"{name}.codes", coefficients.permute(2, 0, 1), min_steps=step.expand(len(basis))),
        **_quantize_rows(f"{name}.basis", basis, min_steps=step / component_rms / cell_count**0.5),
        f"{name}.mean": mean.half(),
    }


def _quantize_rows(key: str, rows: Tensor, min_steps: Tensor) -> dict[str, Tensor]:
    """Return `rows` as int8 under `key`, and the step of each row (along the first axis) under `key`.steps.

    A step is widened where values would be clipped, because the peaks are the small objects.
    """
    steps = torch.maximum(min_steps, rows.flatten(1).abs().amax(1) / 127).clamp(min=1e-12)
    broadcast_shape = (-1, *[1] * (rows.ndim - 1))
    codes = (rows / steps.view(broadcast_shape)).round().to(torch.int8)
    return {key: codes, f"{key}.steps": steps}


def _dequantize_rows(key: str, tensors: dict[str, Tensor]) -> Tensor:
    """Invert `_quantize_rows` for a matrix."""
    return tensors[key] * tensors[f"{key}.steps"][:, None]


def _compress_tensors(tensors: dict[str, Tensor]) -> bytes:
    # Quantized values hold few repeated sequences, so only long matches are used, and entropy coding does the rest.
    options: dict[int, int] = {
        zstd.CompressionParameter.compression_level: 1,
        zstd.CompressionParameter.min_match: 7,
    }
    content = safetensors.torch.save({key: tensor.contiguous() for key, tensor in tensors.items()})
    return zstd.compress(content, options=options)


def _decompress_tensors(packed: bytes) -> dict[str, Tensor]:
    return safetensors.torch.load(zstd.decompress(packed))
