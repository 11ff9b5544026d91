"""A pool that exceeds the candidate pool, in a real Label Studio."""

from boxloop.jobs.scan_job import run_supervised_scan
from boxloop.storage.database import open_database
from boxloop.storage.project_settings import SimilarityQuery
from boxloop.storage.scan_state import get_scan_state
from support.label_studio import LabelStudioProject


def test_a_search_finds_an_image_outside_the_random_candidate_pool(client, backend):
    project = LabelStudioProject(client)
    for _ in range(2):
        project.add_shapes(range(5))
    backend.update_settings(shortlist=3, queue_length=2)
    backend.connect(project)
    backend.run_until_idle(project)
    directory = backend.get_directory(project)
    with open_database(directory.database_path) as database:
        candidate_seeds = {project.seeds_by_task[task_id] for task_id in database.acquisition.get_shortlist(3)}
    seed = min(set(range(5)) - candidate_seeds)
    example_id, copy_id = (task_id for task_id in project.task_ids if project.seeds_by_task[task_id] == seed)
    project.skip_task(example_id)
    directory.update_settings(similarity_queries=[SimilarityQuery(task_id=example_id)])
    status = backend.run_until_idle(project)
    assert (status.scan.scanned, status.next_tasks[0].task_id != copy_id) == (0, True)
    assert directory.job_state.get_seconds_since_activity() < 600

    for _ in range(2):  # the scan, and then the selection
        run_supervised_scan(backend.services, project.id)
    status = backend.run_until_idle(project)
    assert (status.scan.scanned, status.scan.total, status.warnings) == (9, 9, [])
    assert project.fetch_next_task()["id"] == copy_id
    assert not get_scan_state(directory).get_triggers()
