"""The format of estimate.json, whose keys are also those of `boxloop estimate --json`."""

from datetime import datetime

from boxloop.storage.json_record import JsonRecord
from boxloop_model.analysis.model_labeling import LabelingRates


class LabelingEstimate(JsonRecord):
    created_at: datetime
    version: int
    display_hash: str
    """Hash of the label config and the threshold that were used."""
    sample_task_ids: list[int]
    unlabeled_task_count: int
    rates: list[LabelingRates]
    """By ascending `min_confidence`."""
