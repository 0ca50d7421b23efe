"""Each of the kernel's means on its own and together, on files, processes and loopback servers that are made here."""

import shutil
import socket
import subprocess

import pytest

from cuco_ray.backends import process
from cuco_ray.backends.sandbox import Means, Sandbox
from cuco_ray.errors import SetupError
from cuco_ray.model.settings.sandbox import SandboxSettings

HERE = process.means()
CHOICES = {
    "all": HERE,
    "a container": Means(HERE.landlock, HERE.seccomp, namespaces=False),
    "no Landlock": Means(0, HERE.seccomp, HERE.namespaces),
}


@pytest.fixture(params=CHOICES)
def confined(request, tmp_path, monkeypatch):
    means = CHOICES[request.param]
    if not (means.protects_files and means.seccomp):
        pytest.skip(f"this machine's sandbox is: {HERE}")
    monkeypatch.setattr(process, "means", lambda: means)
    (tmp_path / "scratch").mkdir()

    def run(script, **rights):
        box = Sandbox(SandboxSettings(), **rights)
        return process.run(["bash", "-c", script], seconds=60, cwd=tmp_path / "scratch", box=box)

    return run


@pytest.mark.parametrize("rights", [{}, {"gpus": 2, "network": "nccl", "shares_memory": True}], ids=["cpu", "gpu"])
def test_it_writes_its_scratch_folder_reads_what_it_is_given_and_touches_nothing_else(confined, tmp_path, rights):
    for name in ("own", "given"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "file").write_text(f"the {name} text")
    before = [(tmp_path / name / "file").stat() for name in ("own", "given")]
    done = confined(
        "for f in ../own/file ../given/file; do cat $f; chmod 0 $f; touch $f $f.new; ln $f link; cat link; "
        "echo >$f; truncate -s0 $f; mv $f .; rm -rf $f; done; echo mine >kept",
        read=(tmp_path / "given",),
        **rights,
    )
    assert "the given text" in done.output
    assert "the own text" not in done.output
    assert (tmp_path / "scratch/kept").read_text() == "mine\n"
    for name, was in zip(("own", "given"), before, strict=True):
        assert [(path.name, path.stat().st_ctime_ns) for path in (tmp_path / name).iterdir()] == [
            ("file", was.st_ctime_ns)
        ]


@pytest.mark.parametrize("rights", [{}, {"gpus": 2, "network": "nccl", "shares_memory": True}], ids=["cpu", "gpu"])
def test_it_neither_signals_nor_reads_another_process(confined, rights):
    with subprocess.Popen([shutil.which("sleep"), "600"], env={"KEPT": "the other's secret"}) as other:
        done = confined(f"kill -KILL {other.pid}; cat /proc/{other.pid}/environ; echo done", **rights)
        alive = other.poll() is None
        other.kill()
    assert alive
    assert "secret" not in done.output
    assert done.output.endswith("done\n")


def test_it_has_no_network(confined):
    with socket.create_server(("127.0.0.1", 0)) as server:
        connect = f"exec 3<>/dev/tcp/127.0.0.1/{server.getsockname()[1]}"
        assert confined(connect).code == 1
        assert confined(connect, gpus=2, network="nccl").code == 0  # on a port such as NCCL's


def test_it_gets_the_sites_settings_and_nothing_else(confined, monkeypatch):
    secret = ["GITHUB_PAT", "DB_PASS", "DATABASE_URL", "OPENAI_API_KEY", "NVIDIA_API_KEY", "UCX_AUTH_TOKEN"]
    needed = ["NCCL_IB_PKEY", "UCX_TLS", "FI_PROVIDER", "OMPI_MCA_btl", "CUDA_VISIBLE_DEVICES", "LD_LIBRARY_PATH"]
    for name in secret + needed:
        monkeypatch.setenv(name, "x")
    names = {line.partition("=")[0] for line in confined("env").output.splitlines()}
    assert names & set(secret + needed) == set(needed)


def test_a_library_path_does_not_open_the_project(confined, tmp_path, monkeypatch):
    (tmp_path / "notes").write_text("private")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
    assert "private" not in confined("cat ../notes").output


def test_where_files_cannot_be_protected_it_takes_a_setting(tmp_path, monkeypatch):
    monkeypatch.setattr(process, "means", lambda: Means(0, False, False))
    with pytest.raises(SetupError, match="required: false"):
        process.run(["touch", "ran"], seconds=60, cwd=tmp_path, box=Sandbox(SandboxSettings()))
    assert not (tmp_path / "ran").exists()
    process.run(["touch", "ran"], seconds=60, cwd=tmp_path, box=Sandbox(SandboxSettings(required=False)))
    assert (tmp_path / "ran").exists()
    assert "no protection for your files" in str(process.means())
