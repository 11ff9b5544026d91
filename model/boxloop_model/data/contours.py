"""Converts an outline to another shape: a polygon with few vertices, or a rotated box."""

import contourpy
import numpy as np
import shapely

from boxloop_model.data.boxes import Array, Size
from boxloop_model.data.outlines import Mask, Outline, Polygon, get_corners
from boxloop_model.data.shapes import Shape

MAX_EDITABLE_VERTICES = 40
MIN_TOLERANCE_PX = 0.5
TOLERANCE_FRACTION = 0.015
"""How far a simplified polygon may deviate from the contour, as a fraction of the square root of its area."""
TOLERANCE_GROWTH = 1.2


def convert_outline(outline: Outline, shape: Shape, size: Size) -> Outline:
    """Return `outline` as `shape`, on an image of `size`."""
    if shape == Shape.MASK:
        return outline.to_mask(size)
    if shape == Shape.POLYGON:
        return to_polygon(outline, size)
    return Polygon.from_pixels(_fit_rotated_box(_get_ring(outline, size)), size, Shape.ROTATED)


def to_polygon(outline: Outline, size: Size) -> Polygon:
    """A polygon keeps its vertices. A mask loses its holes, and all parts but the largest."""
    if isinstance(outline, Polygon):
        return Polygon(outline.points_normalized)
    return Polygon.from_pixels(_simplify_ring(_get_ring(outline, size)), size)


def _get_ring(outline: Outline, size: Size) -> Array:
    if isinstance(outline, Polygon):
        return outline.to_pixels(size)
    return _trace_largest_contour(outline) * np.divide(size, outline.size)


def _trace_largest_contour(mask: Mask) -> Array:
    """Return the ring through the midpoints of the boundary's pixel edges, shape (vertices, 2)."""
    left, top, right, bottom = mask.extent_px
    bitmap = np.pad(mask.to_bitmap()[top:bottom, left:right], 1)
    rings = contourpy.contour_generator(z=bitmap, line_type="Separate").lines(0.5)
    if not rings:
        return get_corners(mask.extent_px)
    largest = max(rings, key=lambda ring: shapely.Polygon(ring).area)
    return np.asarray(largest) + np.array([left, top]) - 0.5


def _simplify_ring(ring_px: Array) -> Array:
    contour = shapely.Polygon(ring_px)
    tolerance_px = max(MIN_TOLERANCE_PX, TOLERANCE_FRACTION * contour.area**0.5)
    while True:
        # Preserving the topology keeps edges from crossing, and at least three vertices.
        vertices = shapely.get_coordinates(contour.simplify(tolerance_px, preserve_topology=True))[:-1]
        if len(vertices) <= MAX_EDITABLE_VERTICES or tolerance_px > contour.length:
            return vertices
        tolerance_px *= TOLERANCE_GROWTH


def _fit_rotated_box(points_px: Array) -> Array:
    """Return the corners of the smallest enclosing rectangle, shape (4, 2), with a rotation from −45° to 45°."""
    envelope = shapely.oriented_envelope(shapely.multipoints(points_px))
    if not envelope.area:
        return get_corners([*points_px.min(axis=0), *points_px.max(axis=0)])
    corners = shapely.get_coordinates(shapely.orient_polygons(envelope))[:4]  # clockwise, since y points down
    edges = np.roll(corners, -1, axis=0) - corners
    return np.roll(corners, -np.argmax(edges[:, 0] / np.linalg.norm(edges, axis=1)), axis=0)
