"""`time_interleaved`, measured with a fake clock."""

from types import SimpleNamespace

import pytest

from nq.bench import timing


def test_first_call_is_not_timed(monkeypatch):
    clock = SimpleNamespace(seconds=0.0, sleep=lambda _: None, perf_counter=lambda: clock.seconds)
    monkeypatch.setattr(timing, "time", clock)

    def make_call(first_seconds, later_seconds):
        durations = [first_seconds]

        def advance_clock():
            clock.seconds += durations.pop() if durations else later_seconds

        return advance_clock

    seconds = timing.time_interleaved(
        compiled=[make_call(3.6, 0.001)], slow=[make_call(9, 3)], absent=[]
    )
    assert seconds == pytest.approx({"compiled": 0.001, "slow": 3})
