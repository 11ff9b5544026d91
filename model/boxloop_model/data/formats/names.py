"""The names of formats, splits and marks. The command line imports them before it parses its arguments."""

from enum import StrEnum

PREDICTED_DESCRIPTION = "Model-labelled by boxloop"


class DatasetFormat(StrEnum):
    COCO = "coco"
    YOLO = "yolo"
    VOC = "voc"
    LABEL_STUDIO = "label-studio"


class Split(StrEnum):
    TRAIN = "train"
    VALIDATION = "val"
    TEST = "test"
    ALL = "all"


SPLIT_BY_NAME = {
    "train": Split.TRAIN,
    "val": Split.VALIDATION,
    "valid": Split.VALIDATION,
    "validation": Split.VALIDATION,
    "test": Split.TEST,
}
"""The lower-case names that tools give to the key, the list or the directory of a split."""
TRAINING_SPLITS = (Split.TRAIN,)
SCORING_SPLITS = (Split.TEST, Split.VALIDATION)
"""In order of preference."""
