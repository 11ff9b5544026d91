"""The demo's Label Studio project. There is one per image directory and tool, and it is kept between runs."""

from collections.abc import Sequence
from itertools import batched, cycle
from pathlib import Path
from urllib.parse import quote
from xml.etree import ElementTree

from boxloop.label_studio.client import LabelStudioClient
from boxloop_model.data.images import compute_content_hash
from boxloop_model.data.shapes import Shape

LABEL_COLORS = ("#e4572e", "#1b998b", "#5c4d9d", "#c99700", "#2374ab", "#b5179e")
IMPORT_BATCH_SIZE = 2000
MAX_TITLE_CHARACTERS = 50
CONTROL_TAGS = {Shape.POLYGON: "PolygonLabels", Shape.MASK: "BrushLabels"}
"""The other shapes are drawn with RectangleLabels."""


def create_label_config(labels: Sequence[str], shape: Shape = Shape.BOX) -> str:
    view = ElementTree.Element("View")
    control = ElementTree.SubElement(view, CONTROL_TAGS.get(shape, "RectangleLabels"), name="label", toName="image")
    for label, color in zip(labels, cycle(LABEL_COLORS)):
        ElementTree.SubElement(control, "Label", value=label, background=color)
    ElementTree.SubElement(view, "KeyPoint", name="click", toName="image", smartOnly="true")
    ElementTree.SubElement(view, "Image", name="image", value="$image", zoom="true", zoomControl="true")
    ElementTree.indent(view)
    return ElementTree.tostring(view, encoding="unicode")


def prepare_project(
    client: LabelStudioClient,
    image_directory: Path,
    image_files: Sequence[Path],
    labels: Sequence[str],
    shape: Shape = Shape.BOX,
) -> int:
    """Create or update the project of `image_directory`, with a task per file, and return its id.

    The images are not copied, so Label Studio's document root must be the parent of `image_directory`.
    Empty `labels` keep the label config of an existing project.
    """
    project_id = _create_or_update_project(client, image_directory, labels, shape)
    if not client.call("GET", "/api/storages/localfiles/", params={"project": project_id}):
        storage = {"project": project_id, "title": "Images", "path": str(image_directory), "use_blob_urls": True}
        client.call("POST", "/api/storages/localfiles/", json=storage)
    _import_new_images(client, project_id, image_files, document_root=image_directory.parent)
    return project_id


def _create_or_update_project(
    client: LabelStudioClient, image_directory: Path, labels: Sequence[str], shape: Shape
) -> int:
    # The description identifies the project in later runs.
    description = f"boxloop demo {compute_content_hash(bytes(image_directory))[:12]}"
    suffix = f" ({shape})" if shape in CONTROL_TAGS else ""
    description += suffix
    projects = client.call("GET", "/api/projects/", params={"page_size": 100, "include": "id,description"})["results"]
    project_id = next((project["id"] for project in projects if project["description"] == description), None)
    if project_id is None:
        fields = {
            "title": f"Demo: {image_directory.name}"[: MAX_TITLE_CHARACTERS - len(suffix)] + suffix,
            "description": description,
            "label_config": create_label_config(labels or ["object"], shape),
        }
        project_id = client.call("POST", "/api/projects/", json=fields)["id"]
    elif labels:
        client.call("PATCH", f"/api/projects/{project_id}/", json={"label_config": create_label_config(labels, shape)})
    return int(project_id)


def _import_new_images(
    client: LabelStudioClient, project_id: int, image_files: Sequence[Path], document_root: Path
) -> None:
    pages = client.iterate_task_pages(project_id, "id,data")
    imported_urls = {task["data"].get("image") for page in pages for task in page.tasks}
    urls = [f"/data/local-files/?d={quote(path.relative_to(document_root).as_posix())}" for path in image_files]
    new_tasks = [{"image": url} for url in urls if url not in imported_urls]
    for batch in batched(new_tasks, IMPORT_BATCH_SIZE, strict=False):
        client.call("POST", f"/api/projects/{project_id}/import", json=batch)
