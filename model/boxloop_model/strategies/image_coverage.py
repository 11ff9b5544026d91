"""Image coverage: selects the images whose embeddings best cover those of the pool.

The idea is that of Sener and Savarese's core sets, as surveyed in section II of de Boer et al., "Rapid Annotation Tool
to Train Novel Concept Detectors with Active Learning".
"""

from collections.abc import Iterator, Sequence

import numpy as np

from boxloop_model.strategies.coverage import CoverageStrategy
from boxloop_model.strategies.facility_location import create_image_objective, normalize_image_embeddings, select_greedy
from boxloop_model.strategies.interface import AcquisitionFeatures


class ImageCoverage(CoverageStrategy):
    def order(
        self, unlabeled: Sequence[AcquisitionFeatures], labeled: Sequence[AcquisitionFeatures], batch_size: int
    ) -> Iterator[int]:
        embeddings = normalize_image_embeddings(unlabeled, labeled)
        objective = create_image_objective(embeddings, image_weights=np.ones(len(unlabeled)))
        return select_greedy(objective, len(unlabeled))
