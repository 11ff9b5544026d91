"""Kills the worker at seeded moments while an annotator works, and checks the state after each kill."""

import argparse
import random
import time
from collections import Counter
from contextlib import suppress

from boxloop.storage.locks import is_locked
from boxloop_model.detectors import create_trainer
from boxloop_model.detectors.settings import DetectorSettings
from boxloop_model.utils.cache import NoCache
from boxloop_model.utils.progress import Stage
from installation import run_installation

WRITING_VERSION = "writing a version"
TARGET_STAGES = [Stage.READING_TASKS, Stage.TRAINING, WRITING_VERSION, Stage.RANKING, Stage.PUBLISHING]
STAGE_TIMEOUT_SECONDS = 45


class KillTest:
    def __init__(self, deployment, project, seed):
        self.checked_numbers = set()
        self._deployment = deployment
        self._project = project
        self._directory = deployment.data.get_project(project.id)
        self._trainer = create_trainer(DetectorSettings(), NoCache())
        self._rng = random.Random(seed)
        self._last_kill_time = 0

    def kill_and_restart_worker(self):
        """Annotate a task, and kill the worker in a random stage. Return the stage that was hit."""
        task = self._deployment.annotate_task(self._project)
        assert task["predictions"][0]["result"], "the last model no longer serves"
        target_stage = self._rng.choice(TARGET_STAGES)
        stage = self._wait_for_stage(target_stage)
        if target_stage != WRITING_VERSION:  # which takes only milliseconds
            time.sleep(self._rng.uniform(0, 0.3))
            stage = self._get_stage()
        self._deployment.kill("worker")
        self._last_kill_time = time.time()
        job_state = self._directory.job_state
        assert not is_locked(job_state.lock_path), "the cycle's lock is stuck"
        assert not is_locked(job_state.connection_lock_path), "the connection's lock is stuck"
        self._deployment.start("worker")
        return stage

    def check_versions(self):
        versions = self._directory.versions
        assert versions.get_current(), "no version is current"
        for number in set(versions.list_numbers()) - self.checked_numbers:
            assert versions.get(number), f"version {number} has no valid record"
            assert self._trainer.load(versions.get_directory(number)).can_detect, f"version {number} is broken"
            self.checked_numbers.add(number)

    def _wait_for_stage(self, target_stage):
        deadline = time.monotonic() + STAGE_TIMEOUT_SECONDS
        labeled_ids = self._deployment.labeled_ids_by_project[self._project.id]
        while (stage := self._get_stage()) != target_stage and time.monotonic() < deadline:
            if stage == Stage.IDLE and self._deployment.get_status(self._project).labels_used == len(labeled_ids):
                self._deployment.annotate_task(self._project)  # the stage was missed, so start another cycle
            time.sleep(0.01 if stage in (Stage.TRAINING, Stage.VALIDATING) else 0.05)
        return stage

    def _get_stage(self):
        if not is_locked(self._directory.job_state.lock_path):
            return Stage.IDLE
        with suppress(FileNotFoundError):
            if (self._directory.path / "versions" / "partial").stat().st_mtime > self._last_kill_time:
                return WRITING_VERSION
        return self._directory.job_state.read_state().stage


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with run_installation(effort=0.05, threshold=0.02, min_labels=2, queue_length=4, shortlist=16) as deployment:
        project = deployment.create_project(options.kills + 50)
        deployment.start("worker")
        for _ in range(2):
            deployment.annotate_task(project)
        deployment.wait_until_idle(project)
        test = KillTest(deployment, project, options.seed)
        kills_by_stage = Counter()
        for _ in range(options.kills):
            kills_by_stage[str(test.kill_and_restart_worker())] += 1
            test.check_versions()
        labeled_count = deployment.wait_until_idle(project).tasks["labeled"]
        assert labeled_count == project.get_fields()["num_tasks_with_annotations"]
        assert labeled_count == len(deployment.labeled_ids_by_project[project.id])
    print(f"{options.kills} kills, by stage: {dict(kills_by_stage)}")
    print(f"All {len(test.checked_numbers)} versions load, and the last has all {labeled_count} labeled tasks.")


if __name__ == "__main__":
    main()
