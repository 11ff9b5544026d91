"""When each class entered a project's label config."""

from collections.abc import Sequence

from boxloop.storage.json_record import JsonRecord


class ClassHistory(JsonRecord):
    added_at: dict[str, float]
    """Unix time by Label Studio's clock, per class name. 0 for the classes that the project had when first seen."""

    @classmethod
    def create_updated(cls, previous: ClassHistory | None, names: Sequence[str], now: float) -> ClassHistory:
        if previous is None:
            return cls(added_at=dict.fromkeys(names, 0))
        return cls(added_at={name: previous.added_at.get(name, now) for name in names})
