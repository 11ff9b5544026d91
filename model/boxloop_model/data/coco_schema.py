"""The parts of a COCO file that boxloop reads, with the variants that other tools write."""

from contextlib import suppress
from typing import Annotated

import msgspec

from boxloop_model.data.boxes import Size
from boxloop_model.utils.json_files import SchemaError, decode_value

Id = int | Annotated[str, msgspec.Meta(max_length=255)]
Coordinate = Annotated[float, msgspec.Meta(ge=-1e30, le=1e30)]
SideLength = Annotated[int, msgspec.Meta(ge=0, le=2**31)]
JSON_NULL = msgspec.Raw(b"null")


class CocoImage(msgspec.Struct, gc=False):
    id: Id
    file_name: str
    width: SideLength | None = None
    height: SideLength | None = None
    model_labelled: bool = False

    @property
    def stated_size(self) -> Size | None:
        return (self.width, self.height) if self.width and self.height else None


class CocoCategory(msgspec.Struct, gc=False):
    id: Id
    name: str
    supercategory: str | int | None = None


class CocoBox(msgspec.Struct, array_like=True, gc=False):
    """The array `bbox`, in pixels. Some tools write an empty one for an annotation that has only a polygon."""

    x: Coordinate | msgspec.UnsetType = msgspec.UNSET
    y: Coordinate = 0.0
    width: Coordinate = 0.0
    height: Coordinate | msgspec.UnsetType = msgspec.UNSET
    excess: float | msgspec.UnsetType = msgspec.UNSET
    """Set if the array has too many values. Any further ones are skipped, so that they take no memory."""

    @property
    def has_valid_length(self) -> bool:
        return self.x is msgspec.UNSET or (self.height is not msgspec.UNSET and self.excess is msgspec.UNSET)


class CocoAnnotation(msgspec.Struct, gc=False):
    image_id: Id
    category_id: Id
    bbox: CocoBox | None = None
    iscrowd: bool | float | None = False
    segmentation: msgspec.Raw = JSON_NULL
    attributes: msgspec.Raw = JSON_NULL


class CvatAttributes(msgspec.Struct):
    rotation: float | str | None = None
    """Clockwise degrees about the box's center. `bbox` is the box before this rotation."""


class CocoInfo(msgspec.Struct):
    contributor: str = ""


class CocoFile(msgspec.Struct):
    images: list[CocoImage]
    categories: list[CocoCategory] = []
    annotations: list[CocoAnnotation] = []
    info: msgspec.Raw = JSON_NULL

    @property
    def is_from_label_studio(self) -> bool:
        with suppress(SchemaError):
            return decode_value(self.info, CocoInfo).contributor == "Label Studio"
        return False

    def list_class_categories(self) -> list[CocoCategory]:
        """Return the categories without Roboflow's root: the parent of others, which has no parent and no box."""
        used_ids = {str(annotation.category_id) for annotation in self.annotations}
        parents = {category.supercategory for category in self.categories if category.supercategory != "none"}
        return [
            category
            for category in self.categories
            if category.supercategory != "none" or category.name not in parents or str(category.id) in used_ids
        ]
