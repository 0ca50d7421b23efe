import shutil
import socket
import subprocess
import sys

import pytest

import cuco_ray
from cuco_ray import config, jobs
from cuco_ray.errors import InputError, SetupError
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
