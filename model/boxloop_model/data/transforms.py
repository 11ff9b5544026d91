"""Constructors for the crops and augmentations of an image."""

import numpy as np
from PIL import Image

from boxloop_model.data.boxes import Array, Size, create_rotation_matrix, scale_xyxy
from boxloop_model.data.images import ImageTransform, LazyImage, Rectangle, compute_content_hash

CUTOUT_SIDE_FRACTIONS = (0.05, 0.2)


def create_flip(size: Size) -> ImageTransform:
    """Return a horizontal flip for an image of `size`."""
    return create_crop((0, 0, *size), flipped=True)


def create_crop(xyxy_px: Rectangle, flipped: bool = False) -> ImageTransform:
    """Return a crop, optionally flipped horizontally. Any part outside the image is padded."""
    left, top, right, bottom = xyxy_px
    x_row = [-1.0, 0.0, right] if flipped else [1.0, 0.0, -left]
    y_row = [0.0, 1.0, -top]
    return ImageTransform((right - left, bottom - top), np.array([x_row, y_row]))


def create_downscale(size: Size, factor: float) -> ImageTransform:
    """Return a transform that scales the content by `factor` and keeps the canvas.

    Detectors resize their input, which would undo a smaller canvas.
    """
    return ImageTransform(size, _create_centered_affine(size, np.eye(2) * factor))


def create_rotation(size: Size, degrees_clockwise: float) -> ImageTransform:
    """Return a rotation about the center that scales the content down just enough to keep its corners visible."""
    rotation = create_rotation_matrix(0, 0, degrees_clockwise)[:, :2]
    rotated_size = np.abs(rotation) @ size
    scales_xy = size / rotated_size
    return ImageTransform(size, _create_centered_affine(size, rotation * scales_xy[:, None]))


def create_cutout(size: Size, patch_count: int, seed: int) -> ImageTransform:
    """Return a transform that erases `patch_count` random rectangles, whose sides are 5 % to 20 % of the image's."""
    rng = np.random.default_rng(seed)
    sides = rng.uniform(*CUTOUT_SIDE_FRACTIONS, (patch_count, 2))
    corners = rng.uniform(0, 1 - sides)
    xyxy_px = scale_xyxy(np.hstack([corners, corners + sides]), size).astype(int)
    return ImageTransform(size, np.eye(2, 3), tuple(tuple(box) for box in xyxy_px.tolist()))


def add_noise(image: LazyImage, standard_deviation: float) -> LazyImage:
    """Return `image` with deterministic Gaussian noise. `standard_deviation` is in 8-bit levels."""

    def render_pixels() -> Image.Image:
        pixels = np.asarray(image.get_pixels())
        noise = np.random.default_rng(get_image_seed(image)).standard_normal(pixels.shape, np.float32)
        noisy_pixels = pixels + noise * standard_deviation
        return Image.fromarray(noisy_pixels.round().clip(0, 255).astype(np.uint8))

    key = compute_content_hash(f"{image.key} noise {standard_deviation}".encode())
    return LazyImage(key, image.size, render_pixels)


def get_image_seed(image: LazyImage) -> int:
    """Return a seed that depends only on `image`, so that its random augmentations repeat and stay cached."""
    return int(compute_content_hash(image.key.encode()), 16)


def _create_centered_affine(size: Size, linear: Array) -> Array:
    """Return the 2×3 matrix that applies the 2×2 matrix `linear` about the center of an image of `size`."""
    center = np.divide(size, 2)
    return np.column_stack([linear, center - linear @ center])
