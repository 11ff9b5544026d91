"""What is listed about each ranked task: the strategy's score, the model's confidence and the reason."""

import json
from collections.abc import Mapping
from typing import NamedTuple

from boxloop.label_studio.results.regions import Result
from boxloop.storage.database.base import SqlStore
from boxloop_model.strategies.interface import Reason
from boxloop_model.strategies.ranking import Explanation


class StoredRanking(NamedTuple):
    explanation: Explanation
    version_number: int | None
    """The model that computed the task's acquisition features."""
    confidence: float | None


class RankingStore(SqlStore):
    def set_confidence(self, task_id: int, confidence: float | None) -> None:
        statement = "INSERT INTO rankings (id, confidence) VALUES (?1, ?2) ON CONFLICT DO UPDATE SET confidence = ?2"
        self._write(statement, task_id, confidence)

    def set_explanations(self, explanations: Mapping[int, Explanation]) -> None:
        statement = """INSERT INTO rankings (id, reason, measure, score) VALUES (?1, ?2, ?3, ?4)
            ON CONFLICT DO UPDATE SET (reason, measure, score) = (?2, ?3, ?4)"""
        rows = [(i, json.dumps(reason), measure, score) for i, (reason, measure, score) in explanations.items()]
        with self._connection:
            self._connection.executemany(statement, rows)

    def find_reason(self, task_id: int) -> Reason | None:
        texts = self._select_column("SELECT reason FROM rankings WHERE id = ? AND reason NOT NULL", task_id)
        return Reason(*json.loads(texts[0])) if texts else None

    def get_all(self) -> dict[int, StoredRanking]:
        """Return the unlabeled tasks that have an explanation, by descending score."""
        query = """SELECT id, reason, measure, score, assessed_version, confidence
            FROM rankings CROSS JOIN tasks USING (id)
            WHERE state = 'open' AND reason NOT NULL ORDER BY score DESC, id"""
        return {
            task_id: StoredRanking(Explanation(Reason(*json.loads(reason)), measure, score), version_number, confidence)
            for task_id, reason, measure, score, version_number, confidence in self._connection.execute(query)
        }

    def find_preannotations(self, task_id: int) -> list[Result] | None:
        """Return the regions that were last stored for a task, whichever version predicted them."""
        texts = self._select_column("SELECT results FROM prelabels WHERE id = ?", task_id)
        return json.loads(texts[0]) if texts else None
