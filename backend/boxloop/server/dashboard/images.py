"""Reads task images and encodes the page's thumbnails."""

import io
from collections.abc import Callable

from PIL import Image

from boxloop.services.images import ImageStore, TaskImages
from boxloop.storage.database import open_database
from boxloop.storage.project_directory import ProjectDirectory
from boxloop_model.errors import ImageError

THUMBNAIL_PX = 640  # the maximum width and height
JPEG_QUALITY = 85


def read_task_image(
    image_store: ImageStore,
    project_directory: ProjectDirectory,
    task_id: int,
    image_index: int,
    on_wait: Callable[[], None],
) -> Image.Image:
    """Return the pixels of one of a task's images. `on_wait` is called during a download, and may raise."""
    with open_database(project_directory.database_path) as database:
        task = database.tasks.find(task_id)
        if task is None or image_index >= len(task.sources):
            raise ImageError(f"the project has no task {task_id} with an image at index {image_index}")
        images = TaskImages(image_store, database, on_wait).get_images(task)
        return images[image_index].read()


def encode_thumbnail(image: Image.Image) -> bytes:
    """Return `image` as a JPEG file, scaled down to at most THUMBNAIL_PX."""
    thumbnail = image.copy()
    thumbnail.thumbnail((THUMBNAIL_PX, THUMBNAIL_PX))
    buffer = io.BytesIO()
    thumbnail.save(buffer, "JPEG", quality=JPEG_QUALITY)
    return buffer.getvalue()
