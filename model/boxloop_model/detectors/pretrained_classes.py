"""Matches a project's labels to the classes of a pretrained detector."""

import re
from collections.abc import Sequence

import numpy as np

from boxloop_model.data.boxes import Array
from boxloop_model.data.dataset import Label

UNUSED_CLASS_NAME = "N/A"  # fills the gaps in COCO's class indices

# The priority of each kind of match between a label and a pretrained class.
EXPLICIT_PRIORITY = 3  # the label lists the class in `Label.pretrained_classes`
NAME_PRIORITY = 2
SYNONYM_PRIORITY = 1

# Normalized class names, and their synonyms separated by spaces. A synonym must cover the whole class: "man" or "sedan"
# would get boxes on every person or car.
SYNONYMS = {
    "person": "people persons human pedestrian",
    "bicycle": "bike pushbike",
    "car": "automobile auto vehicle passengercar",
    "motorcycle": "motorbike vehicle",
    "airplane": "aeroplane plane aircraft",
    "bus": "vehicle",
    "truck": "lorry vehicle",
    "boat": "ship vessel",
    "trafficlight": "trafficsignal stoplight",
    "firehydrant": "hydrant",
    **dict.fromkeys(["bird", "cat", "dog", "horse", "sheep", "elephant", "bear", "zebra", "giraffe"], "animal"),
    "cow": "cattle animal",
    "backpack": "rucksack",
    "handbag": "purse",
    "tie": "necktie",
    "suitcase": "luggage",
    "sportsball": "ball",
    "tennisracket": "racket racquet tennisracquet",
    "cup": "mug",
    "knife": "knives",
    "donut": "doughnut",
    "couch": "sofa",
    "pottedplant": "houseplant",
    "diningtable": "table",
    "tv": "television tvmonitor monitor",
    "mouse": "computermouse",
    "remote": "remotecontrol",
    "cellphone": "phone mobilephone smartphone",
    "refrigerator": "fridge",
    "teddybear": "teddy",
    "hairdrier": "hairdryer",
}


def compute_class_map(labels: Sequence[Label], pretrained_names: dict[int, str]) -> Array:
    """Return a matrix of shape (pretrained classes, labels) that is 1 where the class counts as the label, else 0.

    `pretrained_names` holds the class names by index. Each class maps to at most one label: the match with the highest
    priority, and among those the label that matches the fewest classes. So with the labels "lorry" and "vehicle", a
    truck is a lorry.
    """
    class_count = max(pretrained_names, default=-1) + 1
    priorities = np.zeros((class_count, len(labels)))
    for label_index, label in enumerate(labels):
        names = label.pretrained_classes or (label.name,)
        name_forms = {form for name in names for form in _list_name_forms(name)}
        for class_index, class_name in pretrained_names.items():
            normalized_name = _normalize_name(class_name)
            if class_name != UNUSED_CLASS_NAME and normalized_name in name_forms:
                priorities[class_index, label_index] = EXPLICIT_PRIORITY if label.pretrained_classes else NAME_PRIORITY
            elif name_forms.intersection(SYNONYMS.get(normalized_name, "").split()):
                priorities[class_index, label_index] = SYNONYM_PRIORITY
    is_match = priorities > 0
    priorities += is_match / (2 + is_match.sum(axis=0))  # less than 1, so it only breaks ties
    is_best_label = np.arange(len(labels)) == priorities.argmax(axis=1)[:, None]
    return (is_match & is_best_label).astype(np.float32)


def _normalize_name(name: str) -> str:
    """Return `name` in lower case, with only its letters and digits."""
    return re.sub(r"[\W_]+", "", name.casefold())


def _list_name_forms(name: str) -> set[str]:
    """Return the normalized name and its possible singular forms."""
    normalized_name = _normalize_name(name)
    return {normalized_name, normalized_name.removesuffix("s"), re.sub(r"(?<=s|h|x)es$", "", normalized_name)}
