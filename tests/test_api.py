import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

import cuco_ray
from cuco_ray import config, jobs
from cuco_ray.errors import InputError, SetupError
from cuco_ray.store.folder import read
from tests.actors import standin


def test_importing_the_package_imports_nothing_heavy_and_every_export_exists():
    code = "import sys, cuco_ray; print(sorted({'ray', 'pydantic', 'numpy', 'openai'} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True, cwd=standin.ROOT) == "[]\n"
    assert all(callable(getattr(cuco_ray, name)) for name in cuco_ray.__all__)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"backend": "cdua"}, "cuda"),
        ({"shape": ["sim", "defualt"]}, "no shape 'defualt'.*default"),
        ({"ranks": 3}, "Choose from 2, 4"),
        ({"sms": 0}, "--sms"),
        ({"from_run": standin.ROOT / "examples/replay/run"}, "a run of the same step"),
        ({"candidates": 0}, "candidates"),
        ({"address": "http://127.0.0.1:8265"}, "dashboard"),
        ({"address": "nonsense"}, "not the address"),
    ],
)
def test_a_bad_argument_is_named_and_leaves_no_folder(tmp_path, keywords, message):
    with pytest.raises(InputError, match=message):
        cuco_ray.optimize(standin.WORKLOAD, out=tmp_path / "run", **keywords)
    assert not (tmp_path / "run").exists()


def test_transform_overwrites_no_file_of_the_workload(tmp_path):
    folder = shutil.copytree(standin.WORKLOAD, tmp_path / "step")
    (folder / "common.h").touch()
    (tmp_path / "link.cu").symlink_to(folder / "baseline.cu")
    for name in ("baseline.cu", "workload.yaml", "reference.py", "common.h", "seeds/push.cu", "../link.cu"):
        with pytest.raises(InputError, match="one of the workload's own files"):
            cuco_ray.transform(folder, comm="lsa", out=folder / name)
    with pytest.raises(InputError, match="does not support 3 ranks"):  # the next check
        cuco_ray.transform(folder, comm="lsa", out=folder / "seeds/new.cu", ranks=3)


def test_a_named_cluster_never_falls_back_to_the_simulator(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    alone = jobs.make_job(standin.WORKLOAD, config.load())
    named = jobs.make_job(standin.WORKLOAD, config.load(), address="auto")
    assert (alone.backend, alone.shapes) == ("sim", ("sim",))
    assert (named.backend, named.shapes) == ("cuda", ("default",))


def test_a_cluster_that_is_not_there_fails_at_once(tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(SetupError, match="Cannot join the Ray cluster"):
            cuco_ray.optimize(standin.WORKLOAD, out=tmp_path / "run", address=f"127.0.0.1:{closed.getsockname()[1]}")


def test_transform_and_report_replace_no_file_of_the_users(tmp_path):
    out = shutil.copytree(standin.ROOT / "examples/replay/run", tmp_path / "run")
    before = {file.name: file.read_bytes() for file in out.iterdir()}
    with pytest.raises(InputError, match="is not as cuco-ray wrote it"):
        cuco_ray.transform(standin.WORKLOAD, comm="lsa", out=out / "best.cu")
    for name in ("run.db", "best.cu"):
        with pytest.raises(InputError, match="no report as cuco-ray wrote it"):
            cuco_ray.write_report(out, out / name)
    page = cuco_ray.write_report(out, cuco_ray.write_report(out, tmp_path / "page.html"))
    assert cuco_ray.status(out).phase == "done"
    assert {file.name: file.read_bytes() for file in out.iterdir()} == before  # reading changes nothing

    page.write_text(edited := page.read_text().replace("<body", "<p>My note</p><body"))
    with pytest.raises(InputError, match="no report as cuco-ray wrote it"):
        cuco_ray.write_report(out, page)
    page.rename(out / "report.html")
    assert "My note" not in cuco_ray.write_report(out).read_text()
    assert [file.read_text() for file in out.glob("report.kept-*.html")] == [edited]


def interrupt(progress):
    raise KeyboardInterrupt(*progress.news)


def test_in_a_ray_job_the_default_folder_outlives_the_job_and_an_early_stop_promises_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}")
    monkeypatch.setenv("XDG_CACHE_HOME", os.environ.get("XDG_CACHE_HOME") or str(Path.home() / ".cache"))
    monkeypatch.setenv("HOME", str(tmp_path))
    with pytest.raises(KeyboardInterrupt, match=f"Writing to {tmp_path}/cuco-ray/runs/knobby") as stop:
        cuco_ray.optimize(standin.WORKLOAD, on_progress=interrupt)
    assert not hasattr(stop.value, "__notes__")


def test_a_placeholder_stops_a_run_before_it_begins(tmp_path):
    step = shutil.copytree(standin.WORKLOAD, tmp_path / "step")
    with (step / "baseline.cu").open("a") as baseline:
        baseline.write("float lr = 0.37f /* TODO: lr */;\n")
    with pytest.raises(InputError, match="lr"):
        cuco_ray.optimize(step, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_shape_may_be_given_as_sizes_and_is_no_change_of_the_workload():
    job = jobs.make_job(standin.WORKLOAD, config.load(), backend="sim", shape="n=512")
    assert job.workload.largest_dims(job.shapes[0], 2)["n"] == 512
    assert jobs.changes(job, str(standin.WORKLOAD)) == []


def test_a_run_from_gpus_goes_on_without_them_only_if_forced():
    with read(standin.ROOT / "examples/replay/run") as run:
        with pytest.raises(InputError, match=r"began on GPUs.*--force"):
            jobs.resumed(run, config.load(), 0, force=False)
        assert [jobs.resumed(run, config.load(), gpus, force=True).backend for gpus in (0, 1)] == ["sim", "cuda"]
