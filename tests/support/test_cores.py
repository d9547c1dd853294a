import os
from pathlib import Path

import pytest

from sartor.runtime.options import checked_options
from sartor.support.cores import cpu_quotas, usable_cores


@pytest.mark.parametrize(
    ("files", "quotas"),
    [
        ({}, []),
        ({"a/b/cpu.max": "max 100000\n"}, []),
        ({"a/b/cpu.max": "150000 100000\n", "cpu.max": "50000 100000\n"}, [2, 1]),
        ({"a/cpu.max": "140000 100000\n", "cpu.max": "10000 100000\n"}, [1, 1]),
        ({"cpu/a/cpu.cfs_quota_us": "300000\n", "cpu/a/cpu.cfs_period_us": "100000\n"}, [3]),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, []),
    ],
)
def test_quotas_of_a_control_group_and_those_above_it(tmp_path, files, quotas):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert list(cpu_quotas(tmp_path, Path("a/b"))) == quotas


@pytest.mark.parametrize(("quotas", "cores"), [([], 4), ([8, 3], 3), ([8], 4)])
def test_the_least_of_the_affinity_mask_and_the_quotas_counts(monkeypatch, quotas, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 2, 4, 6}, raising=False)
    monkeypatch.setattr("sartor.support.cores.cpu_quotas", lambda *_: quotas)
    assert usable_cores() == cores
    assert [checked_options(count).threads for count in (None, 2, 64)] == [cores, 2, cores]
    assert checked_options(64, cores=[0, 2]).threads == 2
