"""What ranking stores about unlabeled tasks: acquisition features, work claims and similarities."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import islice

import safetensors.numpy

from boxloop.storage.database.base import SqlStore
from boxloop.storage.database.checkpoints import ACQUISITION_HASH
from boxloop_model.analysis.pool_scan.selection import compute_round_sizes
from boxloop_model.strategies.interface import AcquisitionFeatures


class AcquisitionStore(SqlStore):
    def get_candidates(self, limit: int) -> dict[int, int | None]:
        """Return a random sample of the unlabeled tasks, each with the version that computed its features, if any.

        The sample and its order stay the same, but for the tasks that leave it.
        """
        query = "SELECT id, assessed_version FROM tasks WHERE state = 'open' AND retry_at IS NULL ORDER BY lot LIMIT ?"
        return dict(self._connection.execute(query, (limit,)))

    def get_shortlist(self, limit: int) -> dict[int, int | None]:
        """Return the candidate pool, like `get_candidates`: a random sample, then the tasks that the scan selected."""
        query = """SELECT id, assessed_version FROM selections CROSS JOIN tasks USING (id)
            WHERE is_active AND state = 'open' AND retry_at IS NULL LIMIT ?"""
        selected = dict(self._connection.execute(query, (limit - compute_round_sizes(limit).random_count,)))
        others = (entry for entry in self.get_candidates(limit).items() if entry[0] not in selected)
        return dict(islice(others, limit - len(selected))) | selected

    def replace_selection(self, task_ids: Sequence[int], limit: int, labeled_count: int) -> None:
        """Make `task_ids` the selected part of the candidate pool, and discard the features of tasks that leave it."""
        with self._connection:
            previous_ids = self.get_shortlist(limit).keys()
            self._connection.execute("UPDATE selections SET is_active = 0 WHERE is_active")
            self._connection.executemany(
                "REPLACE INTO selections VALUES (?, 1, ?)", [(i, labeled_count) for i in task_ids]
            )
            for task_id in previous_ids - self.get_shortlist(limit).keys():
                self._connection.execute("REPLACE INTO selections VALUES (?, 0, ?)", (task_id, labeled_count))
                self._connection.execute("UPDATE tasks SET assessed_version = NULL WHERE id = ?", (task_id,))
                self._connection.execute("DELETE FROM assessments WHERE id = ?", (task_id,))
                self._connection.execute("DELETE FROM rankings WHERE id = ?", (task_id,))
            self._increment_revision()

    def list_replaced_ids(self, min_labeled_count: int) -> list[int]:
        """Return the tasks that left the candidate pool since the project had `min_labeled_count` labeled tasks."""
        query = "SELECT id FROM selections WHERE NOT is_active AND labeled_count >= ?"
        return self._select_column(query, min_labeled_count)

    def clear_selection(self) -> None:
        """Make the candidate pool a random sample again."""
        with self._connection:
            if self._connection.execute("DELETE FROM selections").rowcount:
                self._increment_revision()

    def get_features(self, task_id: int) -> list[AcquisitionFeatures]:
        """Return one entry per image of the task, or none if they have not been computed."""
        features_by_image: dict[str, AcquisitionFeatures] = defaultdict(dict)
        for content in self._select_column("SELECT notes FROM assessments WHERE id = ?", task_id):
            for key, array in sorted(safetensors.numpy.load(content).items()):
                image_index, _, name = key.partition(".")
                features_by_image[image_index][name] = array
        return list(features_by_image.values())

    def set_features(
        self, task_id: int, version_number: int, features_by_image: Sequence[AcquisitionFeatures], acquisition_hash: str
    ) -> None:
        """Store a task's features, unless the ACQUISITION_HASH checkpoint no longer equals `acquisition_hash`."""
        arrays = {
            f"{image_index}.{name}": array.copy()
            for image_index, features in enumerate(features_by_image)
            for name, array in features.items()
        }
        statement = """UPDATE tasks SET assessed_version = ?
            WHERE id = ? AND (SELECT value FROM facts WHERE name = ?) = ?"""
        parameters = (version_number, task_id, ACQUISITION_HASH.stored_name, ACQUISITION_HASH.encode(acquisition_hash))
        with self._connection:
            if self._connection.execute(statement, parameters).rowcount:
                content = safetensors.numpy.save(arrays)
                self._connection.execute("REPLACE INTO assessments VALUES (?, ?)", (task_id, content))

    def count_with_features(self, version_number: int) -> int:
        query = "SELECT count(*) FROM tasks WHERE state = 'open' AND assessed_version = ?"
        return int(self._select_column(query, version_number)[0])

    def claim_task(self, task_id: int) -> bool:
        """Reserve a task for this worker. Return False if another worker has it."""
        with self._connection:
            return bool(self._connection.execute("INSERT OR IGNORE INTO claims VALUES (?)", (task_id,)).rowcount)

    def clear_claims(self) -> None:
        self._write("DELETE FROM claims")

    def get_similarities(self) -> dict[int, float]:
        """Return each scored unlabeled task's similarity to the search queries, the highest first."""
        query = "SELECT id, score FROM likeness CROSS JOIN tasks USING (id) WHERE state = 'open' ORDER BY score DESC"
        return dict(self._connection.execute(query))

    def set_similarity(self, task_id: int, similarity: float) -> None:
        self._write("REPLACE INTO likeness VALUES (?, ?)", task_id, similarity)
