"""Pre-annotations follow the project's label config."""

from support.images import create_shapes_png
from support.label_studio import SHAPES_CONFIG, LabelStudioProject, to_data_uri

IMAGE_LIST_CONFIG = """<View><Image name="pages" valueList="$scans"/><Rectangle name="box" toName="pages"/>
<Labels name="kind" toName="pages"><Label value="円" alias="c"/><Label value="big square"/></Labels>
<TextArea name="remark" toName="pages"/></View>"""


def get_preannotated_classes(project):
    regions = [region for prediction in project.list_queue_predictions() for region in prediction["result"]]
    return {region["value"]["rectanglelabels"][0] for region in regions}


def test_a_removed_class_is_never_preannotated(client, backend, portrait_path):
    project = LabelStudioProject(client, SHAPES_CONFIG.replace('value="circle"', 'value="person"'))
    project.upload_image("0.jpg", portrait_path.read_bytes())
    backend.update_settings(threshold=None)
    backend.connect(project)
    status = backend.run_until_idle(project)
    assert status.model_version  # "person" is a class of the pretrained proposer
    assert status.labels_used == 0
    assert get_preannotated_classes(project) == {"person"}

    project.update(label_config=SHAPES_CONFIG)
    assert project.fetch_next_task()["predictions"][0]["result"] == []
    assert backend.run_until_idle(project).model_version is None
    assert project.list_queue_predictions()[0]["result"] == []


def test_thresholds_in_the_label_config_override_the_setting(project, backend):
    backend.run_until_idle(project)
    kept_class, *other_classes = get_preannotated_classes(project)
    assert other_classes
    config = SHAPES_CONFIG.replace('name="label"', 'name="label" model_score_threshold="1"')
    config = config.replace(f'value="{kept_class}"', f'value="{kept_class}" model_score_threshold="0.02"')
    project.update(label_config=config)
    backend.run_until_idle(project)
    assert get_preannotated_classes(project) == {kept_class}


def test_rectangles_with_separate_labels_on_a_list_of_images(client, backend):
    project = LabelStudioProject(client, IMAGE_LIST_CONFIG)
    scans = [to_data_uri(create_shapes_png(seed)) for seed in range(4)]
    labeled_id, _ = project.add_tasks([{"scans": scans[:2]}, {"scans": scans[2:]}])
    geometry = {"x": 10, "y": 10, "width": 20, "height": 20}
    region_fields = {"id": "a", "to_name": "pages", "item_index": 1}
    annotation = [
        region_fields | {"from_name": "box", "type": "rectangle", "value": geometry},
        region_fields | {"from_name": "kind", "type": "labels", "value": geometry | {"labels": ["c"]}},
        {"from_name": "remark", "to_name": "pages", "type": "textarea", "value": {"text": ["fine"]}},
    ]
    project.submit_annotation(labeled_id, annotation)
    backend.update_settings(min_labels=1, threshold=0.0)
    backend.connect(project)
    status = backend.run_until_idle(project)
    assert (status.labels_used, status.boxes_used, status.failing) == (1, 1, False)

    task = project.fetch_next_task()
    results = task["predictions"][0]["result"]
    expected_kinds = {(0, "rectangle"), (0, "labels"), (1, "rectangle"), (1, "labels")}
    assert {(result["item_index"], result["type"]) for result in results} == expected_kinds
    assert ["c"] in [result["value"].get("labels") for result in results]
    assert len({result["id"] for result in results}) * 2 == len(results)
    # Unlike a single write, the bulk import validates against the label config.
    predictions = [{"task": task["id"], "result": results, "score": 0.5}]
    assert client.call("POST", f"/api/projects/{project.id}/import/predictions", json=predictions)["created"] == 1
