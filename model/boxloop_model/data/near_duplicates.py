"""Finds images that show nearly the same picture, such as video frames and resized or recompressed copies."""

from collections.abc import Sequence

import numpy as np
from PIL import Image
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from boxloop_model.data.boxes import Array
from boxloop_model.data.images import LazyImage
from boxloop_model.utils.progress import ProgressCallback, Stage, ignore_progress, track_progress

THUMBNAIL_SIDE_PX = 16
BLOCK_ROW_COUNT = 128
"""Similarities are computed for this many images at a time, so that the whole matrix is never in memory."""


def compute_signatures(images: Sequence[LazyImage], report_progress: ProgressCallback = ignore_progress) -> Array:
    """Return unit vectors, shape (images, channels). A dot product is the correlation of two gray thumbnails."""
    # The last channel stays 1. It gives an image of one color a direction, so that it matches its copies.
    signatures = np.ones((len(images), THUMBNAIL_SIDE_PX**2 + 1), np.float32)
    for index, image in enumerate(track_progress(images, Stage.COMPARING_IMAGES, report_progress)):
        thumbnail = image.read().convert("L").resize((THUMBNAIL_SIDE_PX,) * 2, Image.Resampling.BILINEAR)
        values = np.asarray(thumbnail, np.float32).ravel()
        signatures[index, :-1] = values - values.mean()
    return signatures / np.linalg.norm(signatures, axis=1, keepdims=True)


def group_near_duplicates(signatures: Array, min_similarity: float) -> Array:
    """Return a group index per row of `signatures`, shape (images,). A chain of near-duplicates forms one group."""
    groups = np.arange(len(signatures))
    for start in range(0, len(signatures), BLOCK_ROW_COUNT):
        end = start + BLOCK_ROW_COUNT
        rows, columns = np.nonzero(signatures[start:end] @ signatures[:end].T >= min_similarity)
        edges = (groups[start + rows], groups[columns])
        graph = coo_array((np.ones(len(rows), bool), edges), shape=(len(groups), len(groups)))
        _, merged_groups = connected_components(graph, directed=False)
        groups = merged_groups[groups]
    return groups


def find_near_duplicates(signatures: Array, references: Array, min_similarity: float) -> Array:
    """Return which rows of `signatures` are a near-duplicate of a row of `references`, shape (images,)."""
    is_duplicate = np.zeros(len(signatures), bool)
    for start in range(0, len(references), BLOCK_ROW_COUNT):
        is_duplicate |= (references[start : start + BLOCK_ROW_COUNT] @ signatures.T >= min_similarity).any(axis=0)
    return is_duplicate
