"""Object coverage: selects the images that best cover the pool's detected objects, weighted by their objectness.

Sener and Savarese's core-set idea (see image_coverage.py), on the local regions that Yu et al., "Consistency-based
Active Learning for Object Detection", argue for.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from boxloop_model.strategies.coverage import CoverageStrategy
from boxloop_model.strategies.facility_location import create_object_objective, select_greedy
from boxloop_model.strategies.interface import AcquisitionFeatures


class ObjectCoverage(CoverageStrategy):
    def order(
        self, unlabeled: Sequence[AcquisitionFeatures], labeled: Sequence[AcquisitionFeatures], batch_size: int
    ) -> Iterator[int]:
        objectness = np.concatenate([features["scores"].sum(axis=1) for features in unlabeled])
        objective = create_object_objective(unlabeled, labeled, object_weights=objectness)
        return select_greedy(objective, len(unlabeled))
