import pytest

from slurm_launch.core.clock import parse_duration, parse_slurm_time


def test_our_bare_numbers_are_seconds_and_slurms_are_minutes():
    assert [parse_duration(text) for text in ("90", "90s", "15m", "2h")] == [90, 90, 900, 7200]
    times = ("90", "1:30", "1:00:00", "1-2", "1-2:03", "UNLIMITED")
    assert [parse_slurm_time(text) for text in times] == [5400, 90, 3600, 93600, 93780, None]


@pytest.mark.parametrize("text", ["", "-1", "1:30", "nan", "inf", "1e9", "9" * 400])
def test_other_durations_are_refused(text):
    with pytest.raises(ValueError, match=r"duration|ten years"):
        parse_duration(text)
