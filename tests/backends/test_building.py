"""The cache and the machine's troubles, with the real g++."""

import os
import shutil
import time
from pathlib import Path

import pytest

from cuco_ray import workloads
from cuco_ray.backends import building, cache, process
from cuco_ray.model.job import Job

JOB = Job(
    workload=workloads.load(Path(__file__).parents[2] / "examples/scale_allgather"), backend="sim", shapes=(), ranks=2
)
GXX = ["g++", "-shared", "-x", "c++", "kernel.cu", "-o", building.PRODUCT]


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("CUCO_RAY_CACHE", str(tmp_path / "a cache"))


def build(source="int a;", command=GXX):
    return building.compile_cached(JOB, "test", [], files={"kernel.cu": source}, commands=[command])


@pytest.mark.parametrize(
    "damage",
    [Path.unlink, lambda path: path.write_bytes(b""), lambda path: path.write_bytes(bytes(path.stat().st_size))],
    ids=["deleted", "empty", "zeroed"],
)
def test_a_damaged_entry_is_built_again(damage):
    whole = build()
    for path in [*cache.root().rglob(building.PRODUCT), *cache.root().glob("warden/*/warden")]:
        damage(path)
    assert build() == whole
    assert whole.binary.startswith(b"\x7fELF")


@pytest.mark.parametrize(
    "script",
    [
        "kill -TERM $$",
        "sh -c 'kill -KILL $$'",
        "echo 'g++: fatal error: Terminated signal terminated program cc1plus'; exit 1",
        "echo 'kernel.cu:1:1: fatal error: error writing to a.s: No space left on device'; exit 1",
        "echo 'kernel.cu:1:1: warning: unused'; exec >/dev/full 2>&1; echo 'error: no room'; exit 1",
        "ulimit -f 1; " + " ".join(GXX),
    ],
)
def test_the_machines_trouble_is_neither_the_sources_fault_nor_cached(script):
    verdict = build(command=["sh", "-c", script])
    assert (verdict.status, verdict.cause, verdict.retry) == ("error", "machine", True)
    assert build().binary


def test_a_compile_error_is_cached(monkeypatch):
    failed = build("int a = b;")
    monkeypatch.setattr(process, "run", None)
    assert failed.binary is None
    assert build("int a = b;") == failed


@pytest.mark.skipif(not process.means().protects_files, reason="needs Landlock or user namespaces")
def test_an_include_through_a_macro_reads_no_file_of_the_users(tmp_path):
    (tmp_path / "notes").write_text("my_private_words")
    failed = build(f'#define FILE "{tmp_path / "notes"}"\n#include FILE\n')
    assert failed.binary is None
    assert "my_private_words" not in failed.log


def test_a_cache_that_cannot_be_written_is_named():
    shutil.rmtree(cache.root(), ignore_errors=True)
    cache.root().write_text("a file")
    verdict = build()
    assert verdict.retry
    assert str(cache.root()) in verdict.message and "CUCO_RAY_CACHE" in verdict.message


def test_a_folder_that_goes_during_pruning_fails_no_build(monkeypatch):
    """As the folder of another process's runner does."""
    (passing := cache.root() / "runner-x").mkdir(parents=True)
    scandir = os.scandir

    def remove_first(path):
        if not isinstance(path, int) and Path(path) == passing:
            passing.rmdir()
        return scandir(path)

    monkeypatch.setattr(os, "scandir", remove_first)
    assert build().binary
    assert not passing.exists()


def test_the_entries_used_longest_ago_go_when_it_is_full(monkeypatch):
    monkeypatch.setenv("CUCO_RAY_CACHE_GIB", str(2500 / 2**30))

    def entry(number):
        return cache.entry("test", cache.digest([str(number)]), lambda folder: (folder / "a").write_bytes(bytes(1000)))

    folders = [entry(number) for number in range(3)]
    for age, path in enumerate([*(folder / "contents.json" for folder in folders), cache.root() / "pruned"], 1):
        os.utime(path, (time.time() - 3600 * age,) * 2)
    entry(2)
    folders.append(entry(3))
    assert [folder.exists() for folder in folders] == [False, False, True, True]
