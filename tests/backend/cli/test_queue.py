import csv
import io
import json
import shutil
from pathlib import Path

import pytest
from typer.testing import CliRunner

from boxloop.cli import app
from boxloop.label_studio.queue_scores import QueuePrediction
from boxloop.storage.database import open_database
from boxloop_model.strategies.interface import Reason
from boxloop_model.strategies.ranking import Explanation
from support.fake_project import create_project_directory

RELEASE = Path(__file__).parents[2] / "fixtures" / "release-0.2.2"
FORMULA = '=HYPERLINK("http://example.com");\x1b[2J\n@A1'


def run_queue(*options):
    result = CliRunner().invoke(app, ["queue", "1", *options])
    assert result.exit_code == 0, result.output
    return result.output


@pytest.fixture
def directory():
    """Tasks 3 and 1 are queued, 2 is only ranked, and 4 is neither."""
    directory = create_project_directory(1, task_count=4)
    with open_database(directory.database_path) as database:
        database.queue.set_prediction(3, QueuePrediction(1, 1, 0), 1, is_random_sample=False)
        database.queue.set_prediction(1, QueuePrediction(2, 1, 1), 1, is_random_sample=True)
        database.queue.set_preannotations(3, "", [{"score": 0.5}, {"score": 1.0}])
        database.rankings.set_confidence(2, 0.25)
        database.rankings.set_explanations(
            {3: Explanation(Reason("Novel"), "gain", 2.0), 2: Explanation(Reason(FORMULA), "gain", -1.5)}
        )
    return directory


def test_json_lists_the_queue_and_then_the_other_ranked_tasks(directory):
    keys = ("position", "task_id", "score", "confidence", "reason", "random_sample")
    assert [tuple(task[key] for key in keys) for task in json.loads(run_queue("--json"))] == [
        (1, 3, 2.0, 0.75, "Novel", False),
        (2, 1, None, None, "Drawn at random, for evaluating models", True),
        (None, 2, -1.5, 0.25, FORMULA, False),
    ]


def test_text_stays_text_in_a_spreadsheet_and_a_terminal_and_numbers_stay_numbers(directory):
    *_, row = csv.DictReader(io.StringIO(run_queue("--csv")))
    assert (row["position"], row["score"]) == ("", "-1.5")
    assert row["reason"] == """'=HYPERLINK("http://example.com");[2J@A1"""
    lines = run_queue().splitlines()
    assert lines[1].split() == ["1", "3", "gain", "2.000", "0.75", "Novel"]
    assert len(lines) == 4
    assert all(line.isprintable() for line in lines)


def test_wrong_arguments_and_an_empty_queue_are_explained():
    assert "holds no project 1" in str(CliRunner().invoke(app, ["queue", "1"]).exception)
    create_project_directory(1, task_count=0)
    assert "exclude each other" in CliRunner().invoke(app, ["queue", "1", "--json", "--csv"]).output
    assert "No task is ranked" in run_queue()
    assert json.loads(run_queue("--json")) == []


def test_the_queue_of_release_0_2_2_keeps_its_reasons_and_is_published_again(model_dir):
    shutil.copytree(RELEASE / "data", model_dir, dirs_exist_ok=True)
    similarities = json.loads((RELEASE / "expected.json").read_text())["similarities"]
    tasks = json.loads(run_queue("--json"))
    assert {str(task["task_id"]): task["score"] for task in tasks} == pytest.approx(similarities)
    assert {task["measure"] for task in tasks} == {"similarity"}
    with open_database(model_dir / "projects/1/tasks.sqlite3") as database:
        assert database.queue.list_head(1)[0].version_number is None
