import contextlib
import json
import shutil
import sqlite3
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

import cuco_ray
from cuco_ray.errors import InputError, SetupError
from cuco_ray.store import folder
from cuco_ray.store.folder import RunFolder
from cuco_ray.store.mirror import TakenOver
from tests.store.records import add_trial, begin


@pytest.fixture(params=["path", "uri"])
def out(request, tmp_path):
    return tmp_path / "a run?#%" if request.param == "path" else f"file://{tmp_path}/run"


def opened(out, mode, upload_seconds=0.1):
    return contextlib.closing(RunFolder(out, mode, upload_seconds=upload_seconds))


def ids(out):
    with folder.read(out) as run:
        return [trial.candidate.id for trial in run.trials()]


def eventually(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_a_run_is_read_while_it_is_written_and_goes_on_later(out):
    with opened(out, "new") as run:
        begin(run.journal)
        add_trial(run.journal, 1, 1.5)
        eventually(lambda: folder.has_run(out) and ids(out) == [0, 1])
        assert cuco_ray.status(out).phase == "starting"
        add_trial(run.journal, 2, None)
    stopped = cuco_ray.status(out)
    assert (stopped.phase, stopped.candidates, stopped.failed) == ("stopped", 3, {"check": 1})

    with opened(out, "resume") as run:
        add_trial(run.journal, 3, 1.1)
    assert ids(out) == [0, 1, 2, 3]


def test_a_folder_has_one_writer_and_is_never_overwritten(out):
    with opened(out, "new", upload_seconds=1) as run:  # a lease that outlasts any stall of this machine
        begin(run.journal)
        eventually(lambda: folder.has_run(out))
        with pytest.raises(InputError, match="Another run is writing"):
            RunFolder(out, "resume")
        with pytest.raises(InputError, match=r"Another run is writing|already holds a run"):
            RunFolder(out, "new")
    with pytest.raises(InputError, match="already holds a run"):
        RunFolder(out, "new")
    assert ids(out) == [0]


def test_a_run_that_never_started_does_not_block_the_next(out):
    RunFolder(out, "new").close()
    with pytest.raises(InputError, match=r"not the folder of a run|holds no run"):
        RunFolder(out, "resume")
    RunFolder(out, "new").close()


def test_a_users_own_files_are_kept(tmp_path):
    (tmp_path / "best.cu").write_text("mine")
    with pytest.raises(InputError, match=r"would overwrite best\.cu"):
        RunFolder(tmp_path, "new")
    with pytest.raises(InputError, match="Cannot write to"):
        RunFolder(tmp_path / "best.cu", "new")
    assert (tmp_path / "best.cu").read_text() == "mine"


def test_segments_are_only_added_and_a_dead_writers_lease_runs_out(tmp_path):
    out, journal = f"file://{tmp_path}", tmp_path / "journal"
    with opened(out, "new") as run:
        begin(run.journal)
        lease = (journal / "writer.json").read_bytes()
    (journal / "writer.json").write_bytes(lease)  # as after SIGKILL
    before = {file: file.read_bytes() for file in journal.glob("*.gz")}
    with opened(out, "resume") as run:
        add_trial(run.journal, 1, 1.5)
    after = {file: file.read_bytes() for file in journal.glob("*.gz")}
    assert before.items() < after.items()

    min(after).write_bytes(after[min(after)][:-9])
    with pytest.raises(InputError, match=r"-00000000-\w+\.json\.gz is missing or damaged"):
        RunFolder(out, "resume")


def test_a_writer_that_was_taken_for_dead_stops_and_keeps_its_copy(tmp_path):
    run = RunFolder(f"file://{tmp_path}", "new", upload_seconds=0.1)
    begin(run.journal)

    def taken_over():
        (tmp_path / "theirs").write_text(json.dumps({"writer": "other", "time": time.time(), "seconds": 1}))
        (tmp_path / "theirs").replace(tmp_path / "journal/writer.json")
        return isinstance(run.trouble, TakenOver)

    eventually(taken_over)
    add_trial(run.journal, 1, 1.5)
    with pytest.raises(SetupError, match="kept on this node"):
        run.close()
    assert ids(run.path) == [0, 1]
    shutil.rmtree(run.path)


def test_a_full_disk_is_a_clear_error_and_loses_nothing(tmp_path):
    written = 0
    with opened(tmp_path, "new") as run:
        begin(run.journal)
        run.journal.db.execute(
            f"PRAGMA max_page_count = {run.journal.db.execute('PRAGMA page_count').fetchone()[0] + 9}"
        )
        with pytest.raises(SetupError, match="disk is full"):
            for number in range(1, 10_000):
                add_trial(run.journal, number, 1.0)
                written = number
    with opened(tmp_path, "resume") as run:
        add_trial(run.journal, run.journal.next_id(), 1.0)
    assert ids(tmp_path) == list(range(written + 2))


def test_what_is_not_a_journal_of_ours_is_refused(tmp_path):
    with pytest.raises(InputError, match="Cannot use nonsense://x"):
        RunFolder("nonsense://x", "new")
    (tmp_path / "run.db").write_text("not a database, but long enough to have a header" * 9)
    with pytest.raises(InputError, match="cannot be read"):
        cuco_ray.status(tmp_path)
    (tmp_path / "run.db").unlink()
    with contextlib.closing(sqlite3.connect(tmp_path / "run.db")) as db:
        db.execute("PRAGMA user_version = 99")
    with pytest.raises(InputError, match=r"format 99.*Upgrade"):
        RunFolder(tmp_path, "resume")


def test_a_run_is_found_and_kept_under_its_other_spelling(tmp_path):
    local, uploaded = tmp_path / "local", tmp_path / "up loaded"
    for out in (local, uploaded.as_uri()):
        with opened(out, "new") as run:
            begin(run.journal)
    with pytest.raises(InputError, match=r"would overwrite run\.db"):
        RunFolder(local.as_uri(), "new")
    with pytest.raises(InputError, match="by a path"):
        RunFolder(local.as_uri(), "resume")
    with pytest.raises(InputError, match="already holds a run"):
        RunFolder(uploaded, "new")
    with opened(uploaded, "resume") as run:
        add_trial(run.journal, 1, 1.5)
    assert (ids(local), ids(uploaded), ids(uploaded.as_uri())) == ([0], [0, 1], [0, 1])


def test_a_run_that_never_started_removes_only_its_own_journal(tmp_path):
    (tmp_path / "run.db.bak").write_text("mine")
    RunFolder(tmp_path, "new").close()
    assert [file.name for file in tmp_path.glob("run.db*")] == ["run.db.bak"]


@pytest.mark.parametrize("uri", ["s3://KEY:SE/CRET@bucket/run", "abfs://box@account/run?sv=1&sig=CRET"])
def test_credentials_in_a_uri_are_refused_and_not_repeated(uri):
    with pytest.raises(InputError, match="credentials") as refusal:
        RunFolder(uri, "new")
    assert "CRET" not in str(refusal.value)


def stall(run, ending):
    """Holds each write of a file with this ending. Returns two events: one is held, and it may go on."""
    held, go, write = threading.Event(), threading.Event(), run.mirror.write

    def stalling(name, data):
        if name.endswith(ending):
            held.set()
            go.wait()
        write(name, data)

    run.mirror.write = stalling
    return held, go


def test_a_slow_upload_keeps_the_lease_and_a_late_one_replaces_nothing(tmp_path):
    out = tmp_path.as_uri()
    first = RunFolder(out, "new", upload_seconds=0.5)
    begin(first.journal)
    eventually(lambda: folder.has_run(out))
    held, land = stall(first, ".gz")
    with first.journal.transaction():
        first.journal.insert("events", elapsed=0, text="the first writer's")
    assert held.wait(20)
    with pytest.raises(InputError, match="Another run is writing"):
        RunFolder(out, "resume")

    frozen, thaw = stall(first, "writer.json")
    assert frozen.wait(20)
    with opened(out, "resume") as second:
        second.journal.add_event(0, "the second writer's")
        add_trial(second.journal, 1, 1.5)
        eventually(lambda: ids(out) == [0, 1])
        land.set()
        eventually(lambda: isinstance(first.trouble, TakenOver))
    with folder.read(out) as run:
        assert run.events() == [(0, "the second writer's")]
    thaw.set()
    with pytest.raises(SetupError, match="kept on this node"):
        first.close()
    assert ids(out) == [0, 1]
    shutil.rmtree(first.path)


def test_an_outage_and_damaged_side_files_lose_nothing(tmp_path):
    store, out = tmp_path / "store", (tmp_path / "store/run").as_uri()
    with opened(out, "new") as run:
        begin(run.journal)
        eventually(lambda: folder.has_run(out))
        run.upload_seconds = 0.5  # so that no write is under way when the store goes
        time.sleep(0.3)
        store.rename(tmp_path / "away")
        add_trial(run.journal, 1, 1.5)
        eventually(lambda: run.trouble)
        assert "Cannot reach" in str(run.trouble)
        (tmp_path / "away").rename(store)
    for name in ("writer.json", "progress.json"):
        (store / "run/journal" / name).write_text('{"wri')
    assert cuco_ray.status(out).candidates == 2
    with opened(out, "resume") as run:
        add_trial(run.journal, 2, 1.5)
    assert ids(out) == [0, 1, 2]


def test_a_damaged_journal_is_named_and_not_written_to(tmp_path):
    with opened(tmp_path, "new") as run:
        begin(run.journal)
        for number in range(1, 200):
            add_trial(run.journal, number, 1.0)
    whole = (tmp_path / "run.db").read_bytes()
    (tmp_path / "run.db").write_bytes(damaged := whole[:-50_000] + bytes(50_000))
    for use in (ids, cuco_ray.write_report, cuco_ray.resume):
        with pytest.raises(InputError, match="is damaged"):
            use(tmp_path)
    assert (tmp_path / "run.db").read_bytes() == damaged


def test_an_edited_output_is_kept_and_our_own_are_replaced(out, tmp_path):
    for text in (b"first", b"second", b"third"):
        with opened(out, "new" if text == b"first" else "resume") as run:
            if text == b"first":
                begin(run.journal)
            run.publish({"best.cu": text})
        (best,) = tmp_path.glob("*/best.cu")
        assert (best.read_bytes(), best.stat().st_mode & 0o777) == (text, 0o600)
        if text == b"second":
            best.write_text("mine")
    assert [file.read_text() for file in tmp_path.glob("*/best.kept-*.cu")] == ["mine"]


def test_a_removed_folder_is_noticed(tmp_path):
    with opened(tmp_path / "run", "new") as run:
        begin(run.journal)
        run.journal.check_place()
        shutil.rmtree(tmp_path / "run")
        with pytest.raises(SetupError, match="was removed"):
            run.journal.check_place()


def test_a_killed_writer_leaves_no_local_copy(tmp_path):
    code = "import os, sys; from cuco_ray.store.folder import RunFolder; run = RunFolder(sys.argv[1], 'new')"
    code += "; print(run.path, flush=True); os.kill(os.getpid(), 9)"
    local = subprocess.run(
        [sys.executable, "-c", code, tmp_path.as_uri()], capture_output=True, text=True
    ).stdout.strip()
    assert local
    eventually(lambda: not Path(local).exists())
