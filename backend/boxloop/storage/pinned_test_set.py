"""A project's test set: task ids, and copies of labeled files. It is never trained on."""

import io
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from PIL import Image
from pydantic import BaseModel, Field, FiniteFloat, PositiveInt

from boxloop.storage.json_record import JsonRecord
from boxloop.storage.project_directory import ProjectDirectory
from boxloop_model.data.boxes import Boxes
from boxloop_model.data.dataset import Dataset, Label, LabeledImage
from boxloop_model.data.images import LazyImage
from boxloop_model.errors import BoxloopError
from boxloop_model.utils.files import write_atomically
from boxloop_model.utils.hashing import compute_hash
from boxloop_model.utils.progress import ProgressCallback, Stage, track_progress

MAX_TEST_IMAGES = 20_000


class StoredBox(BaseModel):
    label: str
    xyxy_px: tuple[FiniteFloat, FiniteFloat, FiniteFloat, FiniteFloat]


class StoredImage(BaseModel):
    key: str = Field(pattern=r"^[0-9a-f]+$")
    """The content hash of the user's file, which also names the copy of its pixels."""
    name: str
    size: tuple[PositiveInt, PositiveInt]
    boxes: list[StoredBox]


class StoredImages(JsonRecord):
    """Separate from PinnedTestSet, which each status request reads, since the boxes can take many megabytes."""

    class_names: list[str]
    """The classes that `images` are annotated for."""
    images: list[StoredImage]


class PinnedTestSet(JsonRecord):
    task_ids: list[int] = []
    image_count: int = 0
    images_hash: str = Field(default="", pattern=r"^[0-9a-f]*$")
    """Names the file of the StoredImages, if `image_count` is not 0."""


class PinnedTestSetStore:
    def __init__(self, project_directory: ProjectDirectory) -> None:
        self._record_path = project_directory.path / "test-set.json"
        self._image_directory = project_directory.path / "test-images"

    def read(self) -> PinnedTestSet:
        """A damaged record raises BoxloopError, because without it the test set would be trained on."""
        return PinnedTestSet.read(self._record_path) or PinnedTestSet()

    def get_modification_time(self) -> int | None:
        return self._record_path.stat().st_mtime_ns if self._record_path.exists() else None

    def read_examples(self, test_set: PinnedTestSet, labels: Sequence[Label]) -> list[LabeledImage]:
        """Return the images of `test_set`, with their boxes of `labels`."""
        if not test_set.image_count:
            return []
        path = self._get_annotation_path(test_set.images_hash)
        if (record := StoredImages.read(path)) is None:
            raise BoxloopError(f"{path} is missing. Pin the test set again with `boxloop set --test-file`.")
        index_by_name = {label.name: index for index, label in enumerate(labels)}
        unannotated_classes = frozenset(index_by_name[name] for name in index_by_name.keys() - record.class_names)
        examples = []
        for stored in record.images:
            known_boxes = [box for box in stored.boxes if box.label in index_by_name]
            classes = [index_by_name[box.label] for box in known_boxes]
            boxes = Boxes.from_classes([box.xyxy_px for box in known_boxes], classes, len(labels))
            image = LazyImage(stored.key, stored.size, partial(_read_pixels, self._get_image_path(stored.key)))
            examples.append(LabeledImage(image, boxes, unannotated_classes, stored.name))
        return examples

    def replace(self, task_ids: Sequence[int], files: Dataset, report_progress: ProgressCallback) -> None:
        """Replace the whole test set. A failure leaves the previous one intact."""
        images = []
        for example in track_progress(files.examples, Stage.READING_LABELED_IMAGES, report_progress):
            content = io.BytesIO()
            example.image.get_pixels().save(content, "PNG", compress_level=1)
            write_atomically(self._get_image_path(example.image.key), content.getvalue())
            rows = zip(example.boxes.classes.tolist(), example.boxes.xyxy_px.tolist(), strict=True)
            boxes = [StoredBox(label=files.labels[index].name, xyxy_px=xyxy_px) for index, xyxy_px in rows]
            images.append(StoredImage(key=example.image.key, name=example.name, size=example.image.size, boxes=boxes))
        test_set = PinnedTestSet(task_ids=sorted(task_ids), image_count=len(images))
        if images:
            record = StoredImages(class_names=[label.name for label in files.labels], images=images)
            test_set.images_hash = compute_hash(record.model_dump())
            record.write(self._get_annotation_path(test_set.images_hash))
        test_set.write(self._record_path)
        used_names = {test_set.images_hash, *(image.key for image in images)}
        for path in [each for each in self._image_directory.glob("*") if each.stem not in used_names]:
            path.unlink()

    def _get_annotation_path(self, images_hash: str) -> Path:
        return self._image_directory / f"{images_hash}.json"

    def _get_image_path(self, key: str) -> Path:
        return self._image_directory / f"{key}.png"


def _read_pixels(path: Path) -> Image.Image:
    return LazyImage.from_file(path).read()
