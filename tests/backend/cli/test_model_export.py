from unittest.mock import Mock

import pytest

from boxloop.cli import model_export
from boxloop_model.detectors.quick.model import QuickModel
from boxloop_model.export.onnx_conversion import ExportError
from boxloop_model.features.tiling import TilingConfig


def test_a_tiled_model_gets_no_graph_for_a_guessed_image_size(tmp_path):
    model = Mock(spec=QuickModel, tiling=TilingConfig(tile_scale=4))
    with pytest.raises(ExportError, match="size of its images is not known"):
        model_export._write_onnx_file(model, None, tmp_path / "model.onnx")
