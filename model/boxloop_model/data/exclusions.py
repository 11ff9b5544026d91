"""Reasons for which a reader excludes a region or a task from a data set, and the report that counts them."""

from collections import Counter
from dataclasses import dataclass, field
from enum import StrEnum

MAX_LISTED_SOURCES = 20


class ExclusionReason(StrEnum):
    """Each value completes the sentence "Left out N ..."."""

    NO_AREA = "boxes without an area inside the image"
    NO_LABEL = "boxes without a label"
    UNKNOWN_LABEL = "boxes with a label that the label config lacks"
    NO_EXTENT = "regions whose extent cannot be read"
    MALFORMED_OUTLINE = "regions whose outline is malformed or over a limit"
    CROWD = "crowd regions"
    CONFLICT = "tasks whose annotators disagree"


@dataclass
class ExclusionReport:
    """Everything that was excluded from one data set."""

    counts: Counter[ExclusionReason] = field(default_factory=Counter)
    conflict_task_ids: list[int | str] = field(default_factory=list)
    malformed_sources: list[str] = field(default_factory=list)
    """The tasks or images with an unreadable region, such as "task 7"."""
    image_errors: list[str] = field(default_factory=list)
    """One message per excluded image, which names the image and the cause."""
    notices: list[str] = field(default_factory=list)
    """Complete sentences about the source as a whole, such as which of its splits was read."""

    def add_predicted_notice(self, image_count: int) -> None:
        """Report the images that boxloop marked as model-labelled when it wrote them, if there are any."""
        if image_count:
            self.notices.append(f"{image_count} images are model-labelled: their boxes are a model's predictions.")

    def format_lines(self) -> list[str]:
        lines = [f"Left out {self.counts[reason]} {reason}." for reason in ExclusionReason if self.counts[reason]]
        if sources := list(dict.fromkeys(self.malformed_sources)):
            remaining_count = len(sources) - MAX_LISTED_SOURCES
            remainder = f" and {remaining_count} more" if remaining_count > 0 else ""
            lines.append(f"Draw the unreadable regions again in {', '.join(sources[:MAX_LISTED_SOURCES])}{remainder}.")
        if self.conflict_task_ids:
            task_ids = ", ".join(map(str, self.conflict_task_ids))
            lines.append(
                f"Left out {len(self.conflict_task_ids)} {ExclusionReason.CONFLICT}: {task_ids}. "
                "Correct or delete an annotation of each, or mark one as ground truth."
            )
        return self.notices + lines + [f"Left out: {message}" for message in self.image_errors]
