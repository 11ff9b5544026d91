"""A detector of red, green and blue rectangles, as ONNX graphs with the layouts that Ultralytics exports."""

import numpy as np
import onnx
from PIL import Image, ImageDraw

from boxloop_model.data.boxes import Boxes

COLOR_NAMES = ("red", "green", "blue")
INPUT_WIDTH = 320
INPUT_HEIGHT = 256
SCORE = 0.6
# Each class's row of `values` has its left, top, right and bottom, and whether its color occurs.
GRAPH = """<ir_version: 10, opset_import: ["": 13]>
detector (float[1, 3, {height}, {width}] images) => (float[1, rows, columns] output0) {{
    mean = ReduceMean <axes = [1]> (images)
    excess = Sub (images, mean)
    min_excess = Constant <value = float {{0.33}}> ()
    is_color = Greater (excess, min_excess)
    mask = Cast <to = 1> (is_color)
    in_column = ReduceMax <axes = [2], keepdims = 0> (mask)
    in_row = ReduceMax <axes = [3], keepdims = 0> (mask)
    left = ArgMax <axis = 2> (in_column)
    top = ArgMax <axis = 2> (in_row)
    last_column = ArgMax <axis = 2, select_last_index = 1> (in_column)
    last_row = ArgMax <axis = 2, select_last_index = 1> (in_row)
    one = Constant <value = int64 {{1}}> ()
    right = Add (last_column, one)
    bottom = Add (last_row, one)
    integer_corners = Concat <axis = 2> (left, top, right, bottom)
    corners = Cast <to = 1> (integer_corners)
    is_present = ReduceMax <axes = [2]> (in_row)
    coordinates = MatMul (corners, coordinate_matrix)
    scores = Mul (is_present, score_matrix)
    tail = Add (scores, class_matrix)
    values = Concat <axis = 2> (coordinates, tail)
    output0 = Transpose <perm = {axes}> (values)
}}"""
CORNERS_TO_CENTER = np.array([[0.5, 0, -1, 0], [0, 0.5, 0, -1], [0.5, 0, 1, 0], [0, 0.5, 0, 1]])


def write_color_detector(path, layout="raw", class_names=COLOR_NAMES, **metadata):
    """`layout` is "raw", "segment", "end2end", "nms" or "rt-detr". A value of None removes a key of the metadata."""
    is_raw = layout in ("raw", "segment")
    matrices = {
        "coordinate_matrix": np.eye(4),
        "score_matrix": np.array([[SCORE, 0]] * 3),
        "class_matrix": np.array([[0, 0], [0, 1], [0, 2]]),
    }
    if is_raw:
        mask_coefficients = np.full((3, 32 if layout == "segment" else 0), 7)
        matrices["coordinate_matrix"] = CORNERS_TO_CENTER
        matrices["score_matrix"] = np.hstack([SCORE * np.eye(3), mask_coefficients])
        matrices["class_matrix"] = np.zeros(1)
    if layout == "rt-detr":
        matrices["coordinate_matrix"] = CORNERS_TO_CENTER / ([INPUT_WIDTH, INPUT_HEIGHT] * 2)
    text = GRAPH.format(width=INPUT_WIDTH, height=INPUT_HEIGHT, axes=[0, 2, 1] if is_raw else [0, 1, 2])
    model = onnx.parser.parse_model(text)
    for name, matrix in matrices.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(matrix.astype(np.float32), name))
    properties = {
        "task": "segment" if layout == "segment" else "detect",
        "head": "RTDETRDecoder" if layout == "rt-detr" else "Detect",
        "imgsz": [INPUT_HEIGHT, INPUT_WIDTH],
        "names": dict(enumerate(class_names)),
        "args": {"nms": layout == "nms"},
        "channels": 3,
        "end2end": layout == "end2end",
    } | metadata
    onnx.helper.set_model_props(model, {key: str(value) for key, value in properties.items() if value is not None})
    onnx.save(model, path)
    return path


def draw_rectangles(seed, size=(240, 180)):
    """Return an image with a red and a blue rectangle, and their boxes with the classes COLOR_NAMES."""
    rng = np.random.default_rng(seed)
    corners = rng.uniform(0.02, 0.15, (2, 2)) + np.array([[0, 0], [0.5, 0.5]])
    xyxy_px = (np.hstack([corners, corners + rng.uniform(0.2, 0.3, (2, 2))]) * np.tile(size, 2)).round()
    image = Image.new("RGB", size, (114, 114, 114))
    for (left, top, right, bottom), color in zip(xyxy_px.tolist(), ("red", "blue"), strict=True):
        ImageDraw.Draw(image).rectangle((left, top, right - 1, bottom - 1), color)
    return image, Boxes.from_classes(xyxy_px, [0, 2], len(COLOR_NAMES))
