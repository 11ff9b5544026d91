import pytest

from boxloop.pipeline.cycle import CycleMode, decide_mode


@pytest.mark.parametrize(
    ("conditions", "expected"),
    [
        ("", CycleMode.FULL),
        ("is_up_to_date", CycleMode.SKIP),
        ("is_up_to_date has_challenger", CycleMode.FULL),
        ("is_up_to_date is_forced", CycleMode.FULL),
        ("is_paused", CycleMode.REFRESH),
        ("is_paused is_up_to_date has_challenger", CycleMode.SKIP),
        ("is_paused is_up_to_date is_forced", CycleMode.FULL),
    ],
)
def test_the_mode_of_a_cycle(conditions, expected):
    names = ("is_up_to_date", "is_paused", "is_forced", "has_challenger")
    assert decide_mode(**{name: name in conditions.split() for name in names}) == expected
