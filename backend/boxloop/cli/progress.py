"""Progress bars on the terminal."""

from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TaskID, TimeElapsedColumn

from boxloop_model.utils.progress import ProgressCallback


@contextmanager
def show_progress_bars() -> Iterator[ProgressCallback]:
    """Yield a callback that draws one bar per stage on stderr."""
    description_column, bar_column, *_ = Progress.get_default_columns()
    console = Console(stderr=True)
    with Progress(description_column, bar_column, MofNCompleteColumn(), TimeElapsedColumn(), console=console) as bars:
        bar_ids: dict[str, TaskID] = {}

        def update_bar(stage: str, done: int, total: int) -> None:
            if stage not in bar_ids:
                bar_ids[stage] = bars.add_task(stage)
                if not console.is_terminal:  # a log file receives the bars only at the end
                    console.print(f"{stage}: {total} steps")
            elif not done:
                bars.reset(bar_ids[stage])
            bars.update(bar_ids[stage], completed=done, total=total)

        yield update_bar
