"""Reads the labeled data that a command is given, in any format."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from boxloop.label_studio.export_reader import is_export, read_export
from boxloop.label_studio.label_config import LabelConfig, parse_config
from boxloop_model.data.class_shapes import apply_shape
from boxloop_model.data.coco import read_coco_dataset
from boxloop_model.data.dataset import Dataset
from boxloop_model.data.formats.names import Split
from boxloop_model.data.formats.reader import is_directory_format, read_annotation_index
from boxloop_model.data.formats.text_files import MAX_ANNOTATION_BYTES, read_text
from boxloop_model.data.shapes import Shape
from boxloop_model.errors import BoxloopError
from boxloop_model.utils.progress import ProgressCallback


@dataclass(frozen=True)
class LabeledFiles:
    path: Path
    """A COCO file, a Label Studio JSON export, a YOLO or VOC directory, or a YOLO data set's config file."""
    image_directory: Path | None = None
    label_config_file: Path | None = None
    split: Split | None = None
    shape: Shape = Shape.BOX
    """The shape that all classes get. For a box, outlines are not read."""

    def read(self, default_splits: Sequence[Split], report_progress: ProgressCallback) -> Dataset:
        """Without `split`, a directory gives the first of `default_splits` that it has, or else all its images."""
        return apply_shape(self._read_dataset(default_splits, report_progress), self.shape)

    def _read_dataset(self, default_splits: Sequence[Split], report_progress: ProgressCallback) -> Dataset:
        with_outlines = self.shape != Shape.BOX
        is_directory = is_directory_format(self.path)
        is_label_studio_export = not is_directory and is_export(self.path)
        if self.label_config_file and not is_label_studio_export:
            raise BoxloopError(
                f"--label-config applies only to a Label Studio JSON export, and {self.path} is not one. "
                "Remove --label-config."
            )
        if is_directory:
            index = read_annotation_index(self.path)
            split = self.split or index.find_split(default_splits)
            return index.read_dataset(split, self.image_directory, report_progress, with_outlines)
        if self.split not in (None, Split.ALL):
            raise BoxloopError(f"--split applies only to YOLO and VOC, and {self.path} is neither. Remove --split.")
        if self.image_directory is None:
            raise BoxloopError(f"Give the directory that holds the images of {self.path} as --images.")
        if is_label_studio_export:
            config = read_label_config(self.label_config_file) if self.label_config_file else None
            return read_export(self.path, self.image_directory, report_progress, config, with_outlines)
        return read_coco_dataset(self.path, self.image_directory, report_progress, with_outlines)


def read_label_config(path: Path) -> LabelConfig:
    return parse_config(read_text(path, MAX_ANNOTATION_BYTES))
