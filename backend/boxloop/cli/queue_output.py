"""The output formats of `boxloop queue`."""

import csv
import io
from collections.abc import Iterator, Sequence

from pydantic import TypeAdapter

from boxloop.cli.formatting import remove_unprintable
from boxloop.services.queue_listing import ListedTask

FORMULA_PREFIXES = ("=", "+", "-", "@")
MISSING_VALUE = "-"


def format_queue_json(tasks: list[ListedTask]) -> str:
    return TypeAdapter(list[ListedTask]).dump_json(tasks, indent=2, ensure_ascii=True).decode()


def format_queue_csv(tasks: Sequence[ListedTask]) -> str:
    output = io.StringIO()
    # Text is quoted, so that a spreadsheet that splits at semicolons cannot start a cell inside it.
    writer = csv.writer(output, lineterminator="\n", quoting=csv.QUOTE_STRINGS)
    output.write(",".join(ListedTask.model_fields) + "\n")
    for task in tasks:
        writer.writerow(_escape_formula(value) if isinstance(value, str) else value for _, value in task)
    return output.getvalue()


def format_queue_table(tasks: Sequence[ListedTask]) -> Iterator[str]:
    if not tasks:
        yield "No task is ranked. `boxloop status` shows the project's unlabeled tasks and its stage."
        return
    rows = [("Position", "Task", "Score", "Confidence", "Reason"), *map(_format_cells, tasks)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for *cells, reason in rows:
        yield "  ".join([*(cell.rjust(width) for cell, width in zip(cells, widths, strict=False)), reason])


def _format_cells(task: ListedTask) -> tuple[str, ...]:
    return (
        MISSING_VALUE if task.position is None else str(task.position),
        str(task.task_id),
        MISSING_VALUE if task.score is None else remove_unprintable(f"{task.measure} {task.score:.3f}"),
        MISSING_VALUE if task.confidence is None else f"{task.confidence:.2f}",
        remove_unprintable(task.reason),
    )


def _escape_formula(text: str) -> str:
    """Put an apostrophe before text that a spreadsheet would evaluate. Reasons contain the names of labels."""
    text = remove_unprintable(text)
    return f"'{text}" if text.lstrip().startswith(FORMULA_PREFIXES) else text
