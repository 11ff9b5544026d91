"""Turns labels into the phrases that OWL-ViT searches for."""

import re

from boxloop_model.data.dataset import Label

MAX_PHRASES_PER_LABEL = 16


def create_prompts(label: Label) -> list[str]:
    """Return a phrase for each of the label's `pretrained_classes` or, without any, for its name."""
    names = label.pretrained_classes[:MAX_PHRASES_PER_LABEL] or (label.name,)
    return [f"a photo of a {_split_words(name)}" for name in names]


def _split_words(name: str) -> str:
    """Convert an identifier, such as OtherVehicle or traffic_light, to lower-case words."""
    return " ".join(re.split(r"[\s_/]+|(?<=[a-z])(?=[A-Z])", name)).strip().lower()
