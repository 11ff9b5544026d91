"""Every kind of image URL that a task can hold."""

from PIL import Image

from boxloop.cli.demo.samples import SAMPLE_SIZE, SHAPES, generate_sample_image
from boxloop.storage.job_state import Trigger
from support.file_server import run_file_server
from support.images import create_shapes_png, encode_image
from support.label_studio import LabelStudioProject, to_data_uri, to_regions


def add_s3_storage(project, endpoint_url):
    storage = {
        "project": project.id,
        "bucket": "bucket",
        "s3_endpoint": endpoint_url,
        "region_name": "us-east-1",
        "presign": True,
        "aws_access_key_id": "test",
        "aws_secret_access_key": "test",
    }
    project.client.call("POST", "/api/storages/s3/", json=storage)


def test_images_of_every_source_are_trained_on_and_bad_ones_are_reported(client, label_studio_server, backend):
    project = LabelStudioProject(client)
    local_directory = label_studio_server.local_files_directory / f"set {project.id}"
    project.add_local_storage(local_directory)
    (local_directory / "b c.png").write_bytes(create_shapes_png(1))
    files = {
        "/2.png": create_shapes_png(2),
        "/redirect": "/2.png",
        "/truncated.png": create_shapes_png(2)[:9000],
        "/page": b"<html>",
        "/bucket": b"<ListBucketResult><KeyCount>1</KeyCount></ListBucketResult>",
        "/bucket/a b.png": create_shapes_png(3),
    }
    rotated_image = generate_sample_image(5)[0].transpose(Image.Transpose.ROTATE_90)
    with run_file_server(files) as (host_url, requests):
        add_s3_storage(project, host_url)
        requests.clear()
        valid_urls = [
            f"/data/local-files/?d={local_directory.name}/b c.png",
            f"{host_url}/redirect",
            "s3://bucket/a b.png",
            to_data_uri(create_shapes_png(4)),
        ]
        expected_errors_by_url = {
            f"{host_url}/missing.png": "404",
            f"{host_url}/truncated.png": "damaged",
            f"{host_url}/page": "not an image",
            "/data/upload/0/missing.png": "Label Studio",
            f"file://{local_directory}/b c.png": "no upload",
        }
        valid_ids = [project.upload_image("0.png", create_shapes_png(0))]
        valid_ids += project.add_tasks([{"image": url} for url in valid_urls])
        bad_ids = project.add_tasks([{"image": url} for url in expected_errors_by_url])
        rotated_id = project.upload_image("5.jpg", encode_image(rotated_image, "JPEG", orientation=6))
        project.seeds_by_task = {task_id: seed for seed, task_id in enumerate(valid_ids)}
        for task_id in valid_ids:
            project.annotate_shapes(task_id)
        project.submit_annotation(bad_ids[0], to_regions(generate_sample_image(0)[1], SHAPES, SAMPLE_SIZE))

        backend.connect(project)
        status = backend.run_until_idle(project)
        assert not status.failing
        assert backend.get_trained_fingerprints(project) == project.get_true_fingerprints(valid_ids)
        assert [entry.task_id for entry in status.image_errors] == bad_ids
        for entry, expected_error in zip(status.image_errors, expected_errors_by_url.values(), strict=True):
            assert expected_error in entry.error
        task = project.fetch_next_task()
        region = task["predictions"][0]["result"][0]
        assert (task["id"], region["original_width"], region["original_height"]) == (rotated_id, *SAMPLE_SIZE)

        files["/missing.png"] = create_shapes_png(0)
        backend.get_directory(project).job_state.add_trigger(Trigger.TRAINING)
        status = backend.run_until_idle(project)
        assert (status.labels_used, len(status.image_errors)) == (6, 4)
    assert any("Signature" in request.path for request in requests)
    assert not any("Authorization" in request.headers or "Cookie" in request.headers for request in requests)
