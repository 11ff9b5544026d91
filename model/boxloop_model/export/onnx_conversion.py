"""Converts a PyTorch module to an ONNX graph, and saves it."""

import json
import logging
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import onnx
import torch
from onnxscript import optimizer
from torch import Tensor, nn

from boxloop_model.data.dataset import Label
from boxloop_model.errors import BoxloopError

OPSET_VERSION = 20


class ExportError(BoxloopError):
    """The model cannot be exported to ONNX. Its other files can still be written."""


def convert_module(
    module: nn.Module,
    detector_name: str,
    example_inputs: dict[str, Tensor],
    output_names: Sequence[str],
    dynamic_shapes: tuple[Any, ...] | None = None,
) -> onnx.ModelProto:
    """Return the graph of `module` for inference. The keys of `example_inputs` name the graph's inputs."""
    module.eval().requires_grad_(False)
    arguments = tuple(example_inputs.values())
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            module(*arguments)  # fills the networks' caches, such as their anchors
            program = torch.onnx.export(
                module,
                arguments,
                input_names=list(example_inputs),
                output_names=output_names,
                dynamic_shapes=dynamic_shapes,
                opset_version=OPSET_VERSION,
                optimize=False,  # optimizing doubles the export time, and does not make the graph faster
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise ExportError(f"PyTorch cannot export {detector_name} to ONNX; use the safetensors file") from error
    assert program is not None
    optimizer.fold_constants(program.model, onnx_shape_inference=True)  # otherwise ONNX Runtime warns of each cast
    optimizer.remove_unused_nodes(program.model)
    return program.model_proto


def save_graph(proto: onnx.ModelProto, labels: Sequence[Label], path: Path) -> None:
    """Write `proto` with the class names as its metadata."""
    for node in proto.graph.node:
        del node.metadata_props[:]  # they hold stack traces, with this machine's paths
    onnx.helper.set_model_props(proto, {"labels": json.dumps([label.name for label in labels])})
    onnx.save(proto, path)
