"""The predictions that set the order of the queue.

Label Studio serves the task with the lowest score among the predictions whose model version is the backend's title.
Each new order is a generation whose scores are lower than those of all previous generations. Old predictions therefore
need no update and are never deleted, which would make the submission fail for an annotator who has one open.

So a score cannot be a confidence, but the editor displays it as a percentage. All scores are below 10⁻⁵, which it shows
as 0.00%, like the score that Label Studio's SDK gives a prediction that has none.
"""

from collections.abc import Sequence
from typing import NamedTuple

from boxloop.label_studio.client import Json, LabelStudioClient, LabelStudioError
from boxloop.label_studio.results.regions import Result

STEPS_PER_GENERATION = 10**4
STEP_TOLERANCE = 1e-3
MAX_GENERATION = 10**7
MAX_RANK = 5000


class ScoreScale(NamedTuple):
    """A score is `upper_bound - step_count / steps_per_unit`."""

    upper_bound: float
    steps_per_unit: int


# These define the scores that are stored in Label Studio.
SCORE_SCALE = ScoreScale(upper_bound=1e-5, steps_per_unit=10**16)
SCORE_SCALE_OF_RELEASE_0_2 = ScoreScale(upper_bound=1, steps_per_unit=10**12)


class QueuePrediction(NamedTuple):
    """A prediction in Label Studio, and the queue position in its score. The fields are stored by position."""

    id: int
    generation: int
    rank: int


def compute_queue_score(generation: int, rank: int) -> float:
    """Return a score just above 0 that decreases with `generation` and, within one, increases with `rank`."""
    step_count = generation * STEPS_PER_GENERATION + (STEPS_PER_GENERATION - 1 - rank)
    return SCORE_SCALE.upper_bound - step_count / SCORE_SCALE.steps_per_unit


def find_queue_prediction(predictions: Sequence[Json], title: str) -> QueuePrediction | None:
    """Return the queue prediction of the newest generation among a task's `predictions`.

    An imported prediction may have `title` as its model version too, but its score encodes no queue position.
    """
    candidates = []
    for prediction in predictions:
        score = prediction.get("score")
        if prediction.get("model_version") != title or score is None:
            continue
        scale = SCORE_SCALE if score <= SCORE_SCALE.upper_bound else SCORE_SCALE_OF_RELEASE_0_2
        step_count = (scale.upper_bound - score) * scale.steps_per_unit
        if not 0 < step_count < MAX_GENERATION * STEPS_PER_GENERATION:
            continue
        generation, reversed_rank = divmod(round(step_count), STEPS_PER_GENERATION)
        rank = STEPS_PER_GENERATION - 1 - reversed_rank
        is_exact = abs(step_count - round(step_count)) < STEP_TOLERANCE
        if is_exact and 0 < generation < MAX_GENERATION and rank <= MAX_RANK:
            candidates.append(QueuePrediction(prediction["id"], generation, rank))
    return max(candidates, key=lambda candidate: candidate.generation, default=None)


def write_queue_prediction(
    client: LabelStudioClient, task_id: int, prediction_id: int | None, title: str, score: float, result: list[Result]
) -> int | None:
    """Update the prediction `prediction_id`, or create one if it does not exist.

    Returns the prediction's id, or None if the task has been deleted.
    """
    # With prediction validation on, Label Studio finds the label config through `task`, also in a PATCH.
    body = {"task": task_id, "model_version": title, "score": score, "result": result}
    if prediction_id is not None:
        try:
            return int(client.call("PATCH", f"/api/predictions/{prediction_id}/", json=body)["id"])
        except LabelStudioError as error:
            if error.status != 404:
                raise
    try:
        return int(client.call("POST", "/api/predictions/", json=body)["id"])
    except LabelStudioError as error:
        if error.status == 400 and "does not exist" in str(error):
            return None
        raise
