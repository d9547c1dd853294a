"""Shorter runs leave no case out for good."""

from collections import Counter
from dataclasses import dataclass

import pytest

from tests import sampling


@dataclass(frozen=True)
class Item:
    """Stands in for a case that pytest has collected."""

    originalname: str
    number: int
    one_in: int | None = None
    path = "test_file.py"

    def get_closest_marker(self, name):
        return self.one_in and getattr(pytest.mark, name)(self.one_in)


@pytest.mark.parametrize("count", [1, 3, 10])
def test_the_quick_tier_runs_each_sampled_case_once_in_n_offsets(count):
    plain, sampled = Item("test_plain", 0), [Item("test_slow", n, 4) for n in range(count)]
    runs = [sampling.quick_tier([plain, *sampled], offset) for offset in range(1001, 1005)]
    assert Counter(item for run in runs for item in run) == {plain: 4} | dict.fromkeys(sampled, 1)


def test_every_nth_runs_each_test_at_every_offset_and_each_case_at_some():
    counts = {"test_one": 1, "test_few": 3, "test_many": 10}
    items = [Item(name, n) for name, count in counts.items() for n in range(count)]
    runs = [sampling.every_nth(items, 5, offset) for offset in range(1001, 1006)]
    for run in runs:
        assert [item.originalname for item in run] == [*counts, "test_many"]
    assert {item for run in runs for item in run} == set(items)
