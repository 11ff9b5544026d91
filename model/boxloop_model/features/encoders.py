"""The frozen encoder, DINOv2. Importing this module imports transformers, which takes seconds."""

from torch import Tensor, nn
from torch.nn import functional
from transformers import AutoModel

from boxloop_model.data.boxes import Size
from boxloop_model.features.attention import select_attention
from boxloop_model.features.network_inputs import normalize_pixels
from boxloop_model.features.types import CELL_PX, VIT_INTERMEDIATE, VIT_LAST
from boxloop_model.runtime.device import DeviceConfig
from boxloop_model.runtime.weights import PretrainedWeights


class Encoder(nn.Module):
    """A vision transformer that gives one semantic feature vector per cell of `CELL_PX` input pixels."""

    def __init__(self, weights: PretrainedWeights, device_config: DeviceConfig) -> None:
        super().__init__()
        self._device_config = device_config
        self._model = weights.load(AutoModel, attn_implementation=select_attention(device_config))
        self._model.to(device_config.device, device_config.dtype)

    def forward(self, pixels: Tensor) -> dict[str, Tensor]:
        """Return the maps `VIT_INTERMEDIATE` and `VIT_LAST`, each of shape (images, rows, columns, channels).

        `pixels` holds RGB values from 0 to 255, shape (images, height, width, 3), at the size that
        `compute_resized_size` gives.
        """
        config = self._model.config
        row_count = pixels.shape[1] // config.patch_size
        column_count = pixels.shape[2] // config.patch_size
        output = self._model(normalize_pixels(pixels, self._device_config), output_hidden_states=True)
        intermediate = output.hidden_states[config.num_hidden_layers * 3 // 4]
        tokens_by_map = {
            VIT_INTERMEDIATE: functional.layer_norm(intermediate, intermediate.shape[-1:]),
            VIT_LAST: output.last_hidden_state,
        }
        # The patch tokens follow the class token and any register tokens.
        return {
            name: tokens[:, -row_count * column_count :].unflatten(1, (row_count, column_count))
            for name, tokens in tokens_by_map.items()
        }

    def compute_resized_size(self, input_size: Size) -> Size:
        """Return the size to which an input must be resized so that each of its cells becomes one patch."""
        patch_px = self._model.config.patch_size
        return input_size[0] // CELL_PX * patch_px, input_size[1] // CELL_PX * patch_px
