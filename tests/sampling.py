"""Picks the cases of a shorter run. Over consecutive offsets, every case gets its turn."""

import itertools
import zlib
from collections import Counter


def quick_tier(items, offset):
    """Keeps all unmarked cases, and one in n of each test's cases that are marked `sampled(n)`.

    A marked test with fewer than n cases therefore runs only at some offsets. Each test starts at
    a place that follows from its name, so that no offset gets all of those tests at once.
    """
    seen, kept = Counter(), []
    for item in items:
        if marker := item.get_closest_marker("sampled"):
            index = seen[_test_of(item)]
            seen[_test_of(item)] += 1
            start = offset + zlib.crc32(item.originalname.encode())
            if (index - start) % marker.args[0]:
                continue
        kept.append(item)
    return kept


def every_nth(items, n, offset):
    """Keeps every n-th case of each test, and one case of a test that has fewer than n."""
    tests = (list(cases) for _, cases in itertools.groupby(items, _test_of))
    return [item for cases in tests for item in cases[offset % min(n, len(cases)) :: n]]


def _test_of(item):
    return item.path, item.originalname
