"""Pruning the kernel cache deletes expired builds and abandoned temporary files only."""

import os
import time

import pytest

from nq.kernels import cache

SECONDS_PER_DAY = 86400
ENTRY_NAME = "kernel_0123456789abcdef"


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("NQ_CACHE_DIR", str(tmp_path))


def set_age(path, age_days):
    os.utime(path, (time.time() - age_days * SECONDS_PER_DAY,) * 2)


def make_build(directory, age_days, **other_files):
    """Write one entry, and `other_files` by name, all last modified `age_days` ago."""
    cache.write_entry(directory / ENTRY_NAME, b"code")
    for name, contents in other_files.items():
        (directory / name).write_bytes(contents)
    for path in (*directory.iterdir(), directory):
        set_age(path, age_days)
    return directory


def compile_in_new_process():
    cache._prune_cache.cache_clear()
    cache.write_entry(cache.get_cache_path("new", ()), b"code")


def list_names(directory):
    return {path.name for path in directory.iterdir()}


def test_only_builds_unused_for_30_days_are_deleted(tmp_path):
    expired = make_build(tmp_path / ("a" * 16), 31)
    recent = make_build(tmp_path / ("b" * 16), 29)
    recently_read = make_build(tmp_path / ("c" * 16), 1000)
    current = make_build(cache.get_cache_path("new", ()).parent, 1000)
    assert cache.read_entry(recently_read / ENTRY_NAME) == b"code"
    compile_in_new_process()
    assert not expired.exists()
    assert all((directory / ENTRY_NAME).exists() for directory in (recent, recently_read, current))


def test_temporary_files_are_deleted_only_once_abandoned(tmp_path):
    abandoned, in_progress = f"{ENTRY_NAME}.{'0' * 12}", f"{ENTRY_NAME}.{'1' * 12}"
    build = make_build(tmp_path / ("a" * 16), 2, **{abandoned: b"partial"})
    (build / in_progress).write_bytes(b"partial")
    compile_in_new_process()
    assert list_names(build) == {ENTRY_NAME, in_progress}


def test_other_files_are_kept(tmp_path, tmp_path_factory):
    other_files = {"notes.txt": b"text", "photo_0123456789abcdef": b"no checksum"}
    mixed = make_build(tmp_path / ("a" * 16), 1000, **other_files)
    renamed = make_build(tmp_path / "backup", 1000)
    linked = make_build(tmp_path_factory.mktemp("elsewhere") / "build", 1000)
    (tmp_path / ("b" * 16)).symlink_to(linked)
    (empty := tmp_path / ("c" * 16)).mkdir()
    (file := tmp_path / ("d" * 16)).touch()
    set_age(empty, 1000)
    set_age(file, 1000)
    names = list_names(tmp_path)
    compile_in_new_process()
    assert list_names(mixed) == set(other_files)
    assert list_names(renamed) == list_names(linked) == {ENTRY_NAME}
    assert list_names(tmp_path) > names


def test_cache_directory_may_start_with_tilde(tmp_path, monkeypatch):
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.setenv("NQ_CACHE_DIR", "~/kernels")
    assert cache.get_cache_path("kernel", ()).is_relative_to(tmp_path / "kernels")
