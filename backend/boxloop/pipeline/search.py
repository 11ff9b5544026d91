"""Scores the unlabeled tasks by their similarity to the queries that were given on the dashboard."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import TYPE_CHECKING

import numpy as np

from boxloop.pipeline.context import ProjectContext
from boxloop.pipeline.preemption import TimeBudget
from boxloop.pipeline.rank import MIN_SECONDS
from boxloop.services.images import TaskImages
from boxloop.storage.database.checkpoints import QUERY_HASH
from boxloop.storage.input_hashes import compute_query_hashes
from boxloop.storage.project_settings import SimilarityQuery
from boxloop_model.data.boxes import Array
from boxloop_model.data.images import LazyImage
from boxloop_model.errors import ImageError
from boxloop_model.utils.progress import Stage

if TYPE_CHECKING:
    from boxloop_model.features.types import ImageFeatures

BACKGROUND_TASK_COUNT = 24  # the sample of the pool against which features are whitened
UPLOAD_XYXY_NORMALIZED = (0.1, 0.1, 0.9, 0.9)  # where an uploaded image is taken to show its subject


@dataclass(frozen=True)
class SimilaritySearch:
    context: ProjectContext
    images: TaskImages
    time_budget: TimeBudget
    get_features: Callable[[LazyImage], ImageFeatures]

    def update_similarities(self, queries: Sequence[SimilarityQuery]) -> bool:
        """Score the candidate tasks that have no similarity yet. Return False if the time ran out."""
        acquisition = self.context.database.acquisition
        checkpoints = self.context.database.checkpoints
        query_hashes = compute_query_hashes(queries)
        if checkpoints.get(QUERY_HASH) not in query_hashes:
            checkpoints.update(QUERY_HASH, query_hashes[0])
        if not queries:
            return True
        from boxloop_model.analysis.similarity import SimilarityScorer

        candidates = acquisition.get_shortlist(self.context.settings.shortlist)
        similarities = acquisition.get_similarities()
        pending_ids = [task_id for task_id in candidates if task_id not in similarities]
        if not pending_ids:
            return True
        # Tasks with acquisition features go first: they are already encoded, and take a hundredth of the time.
        pending_ids.sort(key=lambda task_id: candidates[task_id] is None)
        scored_count = len(candidates) - len(pending_ids)
        self.context.report_progress(Stage.SEARCHING, scored_count, len(candidates))

        examples = encode_queries(
            self.context, self.images, queries, lambda image, xyxy: (self.get_features(image), xyxy)
        )
        background_ids = islice(candidates, BACKGROUND_TASK_COUNT)
        background = [features for task_id in background_ids for features in self._load_task_features(task_id)]
        if not examples or not background:
            return True

        scorer = SimilarityScorer(examples, background)
        started = time.monotonic()
        for done_count, task_id in enumerate(pending_ids, scored_count):
            if time.monotonic() - started > MIN_SECONDS and self.time_budget.should_yield(started):
                return False
            self.context.report_progress(Stage.SEARCHING, done_count, len(candidates))
            if task_features := self._load_task_features(task_id):
                acquisition.set_similarity(task_id, max(map(scorer.score, task_features)))
        return True

    def _load_task_features(self, task_id: int) -> list[ImageFeatures]:
        with suppress(ImageError):
            task = self.context.database.tasks.get(task_id)
            return [self.get_features(image) for image in self.images.get_images(task)]
        return []


def encode_queries[Encoding](
    context: ProjectContext,
    images: TaskImages,
    queries: Sequence[SimilarityQuery],
    encode: Callable[[LazyImage, Array], Encoding],
) -> list[Encoding]:
    """Return `encode(image, xyxy_normalized)` for each query whose image can be read."""
    encodings = []
    for query in queries:
        with suppress(ImageError):
            if image := _find_query_image(context, images, query):
                xyxy_normalized = UPLOAD_XYXY_NORMALIZED if query.upload else query.xyxy_normalized
                encodings.append(encode(image, np.array(xyxy_normalized)))
    return encodings


def _find_query_image(context: ProjectContext, images: TaskImages, query: SimilarityQuery) -> LazyImage | None:
    if query.upload:
        return LazyImage.from_file(context.directory.uploads_directory / query.upload)
    task = context.database.tasks.find(query.task_id or 0)
    if task is None or query.image_index >= len(task.sources):
        return None
    return images.get_images(task)[query.image_index]
