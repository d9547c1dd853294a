"""The store of entries: whole and the user's own, or not there."""

import os
import stat
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from sartor import InputError
from sartor.support import cache
from sartor.support.cache import Cache

KEY, OTHER = cache.key("test", 1), cache.key("test", 2)


@pytest.fixture
def store(tmp_path):
    return Cache(tmp_path / "cache")


@pytest.mark.parametrize("size", [0, 100, 3 * 2**20])
def test_an_entry_comes_back(store, size):
    data = os.urandom(size)
    assert store.read(KEY) is None
    assert store.write(KEY, [data[:7], data[7:]])
    assert store.read(KEY) == data


@pytest.mark.parametrize("size", [100, 2 * 2**20])
@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:-1],
        lambda data: data[: len(data) // 2],
        lambda data: data + b"\0",
        lambda data: data[:50] + bytes([data[50] ^ 1]) + data[51:],
    ],
)
def test_a_damaged_entry_is_not_there(store, size, damage):
    store.write(KEY, [os.urandom(size)])
    path = store.folder / KEY
    path.write_bytes(damage(path.read_bytes()))
    assert store.read(KEY) is None


def test_an_entry_under_another_name_is_not_there(store):
    store.write(KEY, [b"code"])
    (store.folder / KEY).rename(store.folder / OTHER)
    assert store.read(OTHER) is None


def test_what_is_no_file_is_not_there(store):
    store.folder.mkdir(0o700)
    os.mkfifo(store.folder / KEY, 0o600)
    (store.folder / OTHER).mkdir()
    assert store.read(KEY) is store.read(OTHER) is None
    assert not store.write(OTHER, [b"code"])


def test_writers_at_once_leave_one_whole_entry(store):
    def write_and_read(number):
        store.write(KEY, [bytes([number]) * 50_000] * 4)
        return set(bytes(store.read(KEY)))

    with ThreadPoolExecutor(8) as pool:
        assert all(len(values) == 1 for values in pool.map(write_and_read, range(32)))
    assert [entry.path.name for entry in store.entries()] == [KEY]


@pytest.mark.parametrize("bit", [stat.S_IWGRP, stat.S_IWOTH])
def test_what_others_can_write_is_not_trusted(store, bit):
    store.write(KEY, [b"code"])
    (store.folder / KEY).chmod(0o644 | bit)
    assert store.read(KEY) is None
    store.write(KEY, [b"code"])
    store.folder.chmod(0o755 | bit)
    with pytest.warns(UserWarning, match="other users can write"):
        assert store.read(KEY) is None
        assert not store.write(OTHER, [b"code"])


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
def test_an_entry_of_another_user_is_not_trusted(store):
    store.write(KEY, [b"code"])
    os.chown(store.folder / KEY, 4321, -1)
    assert store.read(KEY) is None


def test_a_lax_umask_does_not_make_the_cache_distrust_itself(store):
    before = os.umask(0)
    try:
        store.write(KEY, [b"code"])
    finally:
        os.umask(before)
    assert store.read(KEY) == b"code"


def test_a_full_disk_leaves_the_earlier_entry_and_nothing_else(store, monkeypatch):
    store.write(KEY, [b"earlier"])

    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(Path, "replace", full)
    assert not store.write(KEY, [b"later"])
    assert store.read(KEY) == b"earlier"
    assert len(list(store.folder.iterdir())) == 1


def test_the_limit_drops_the_least_recently_used_and_no_other_file(tmp_path):
    store = Cache(tmp_path, limit=2500)
    (tmp_path / "notes.txt").write_bytes(bytes(5000))
    keys = [cache.key("test", number) for number in range(3)]
    for number, key in enumerate(keys[:2]):
        store.write(key, [bytes(1000)])
        os.utime(tmp_path / key, (number, number))
    store.read(keys[0])
    store.write(keys[2], [bytes(1000)])
    assert not store.write(OTHER, [bytes(3000)])
    assert {path.name for path in tmp_path.iterdir()} == {keys[0], keys[2], "notes.txt"}


def test_a_full_cache_is_seldom_listed_and_keeps_its_limit(tmp_path, monkeypatch):
    store, looks, listed = Cache(tmp_path, limit=160 * 104), [], cache._listed
    monkeypatch.setattr(cache, "_listed", lambda folder: looks.append(1) or listed(folder))
    for number in range(400):
        key = cache.key("test", number)
        assert store.write(key, [bytes(100)])
        assert len(list(tmp_path.iterdir())) <= 160
        os.utime(tmp_path / key, (number, number))
    assert len(looks) < 50


def test_an_entry_that_just_fits_stays(tmp_path):
    store = Cache(tmp_path, limit=1010)
    store.write(OTHER, [bytes(100)])
    os.utime(tmp_path / OTHER, (0, 0))
    assert store.write(KEY, [bytes(1000)])
    assert [entry.path.name for entry in store.entries()] == [KEY]


def test_what_a_killed_writer_left_goes_and_a_live_ones_stays(tmp_path):
    for name in (f"{KEY}.0a.part", f"{KEY}.0b.part"):
        (tmp_path / name).write_bytes(b"half")
    os.utime(tmp_path / f"{KEY}.0a.part", (0, 0))
    Cache(tmp_path).write(OTHER, [b"code"])
    assert {path.name for path in tmp_path.iterdir()} == {f"{KEY}.0b.part", OTHER}


def test_a_large_entry_is_not_begun_on_a_disk_without_room(store, monkeypatch):
    monkeypatch.setattr(cache, "_free_bytes", lambda _: 2**20)
    assert not store.write(KEY, [bytes(2**21)])
    assert store.write(KEY, [b"code"])


def test_a_mapped_entry_outlives_its_file_and_cannot_be_written(store):
    store.write(KEY, [data := os.urandom(2**21)])
    view = store.read(KEY)[5:]
    store.trim(0)
    assert (view.readonly, store.entries()) == (True, [])
    assert view == data[5:]


def test_the_environment_moves_sizes_and_turns_it_off(monkeypatch, tmp_path):
    assert cache.current().folder is None
    monkeypatch.setenv("SARTOR_CACHE", str(tmp_path))
    monkeypatch.setenv("SARTOR_CACHE_SIZE", "1.5 GiB")
    assert (cache.current().folder, cache.current().limit) == (tmp_path, 3 * 2**29)
    monkeypatch.delenv("SARTOR_CACHE")
    assert cache.current().folder.name == "sartor"
    monkeypatch.setenv("SARTOR_CACHE_SIZE", "large")
    with pytest.raises(InputError, match="SARTOR_CACHE_SIZE"):
        cache.current()
