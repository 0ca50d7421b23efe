import contextlib
import json
import re
import socket

import pytest

from cuco_ray import config
from cuco_ray.backends import process, sandbox
from cuco_ray.cli import main
from cuco_ray.doctor import diagnose, machine, places, services
from cuco_ray.doctor.places import Place, Site
from cuco_ray.doctor.tour import Tour
from cuco_ray.model.settings.sandbox import SandboxSettings
from tests.llm_server import LlmServer, error


@pytest.fixture
def no_gpu(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.delenv("RAY_ADDRESS", raising=False)


def statuses(checks):
    return {check.name: check.status for check in checks}


def test_a_laptop_with_a_model_server_is_ready(no_gpu):
    with LlmServer(models=["the-model"]) as server:
        diagnosis = diagnose(llm=server.url)
    assert diagnosis.ready and "simulator" in diagnosis.conclusion
    expected = {"Ray": "ok", "compiler": "ok", "simulator": "ok", "GPUs": "absent", "LLM": "ok"}
    assert statuses(diagnosis.checks).items() >= expected.items()
    assert "the-model" in diagnosis.checks[-1].detail


def test_no_compiler_fails_with_the_cure(no_gpu, monkeypatch, tmp_path, capsys):
    (tmp_path / "sh").symlink_to("/bin/sh")
    monkeypatch.setenv("PATH", str(tmp_path))
    assert main(["doctor", "--json"]) == 2
    checks = {check["name"]: check for check in json.loads(capsys.readouterr().out)["checks"]}
    assert checks["compiler"]["status"] == "failed" and "g++" in checks["compiler"]["cure"]
    assert checks["MPI"]["status"] == "absent"


def test_a_cache_that_cannot_be_written(monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("CUCO_RAY_CACHE", str(tmp_path / "file" / "cache"))
    check = machine.cache_folder()
    assert check.status == "failed" and "CUCO_RAY_CACHE" in check.cure


def test_sources_of_replies_that_would_not_work(tmp_path):
    with socket.socket() as closed, LlmServer(models=["the-model"]) as server:
        closed.bind(("127.0.0.1", 0))
        for settings, named in (
            ({"url": f"http://127.0.0.1:{closed.getsockname()[1]}/v1"}, "127.0.0.1"),
            ({"url": server.url, "model": "the-modle"}, "the-model"),
            ({"url": "vllm:big", "vllm": {"command": "no-such-vllm"}}, "no-such-vllm"),
            ({"url": f"replay:{tmp_path}"}, "not the folder of a run"),
        ):
            check = services.language_model(config.load({"llm": settings}).llm)
            assert check.status == "failed" and named in check.detail


def test_only_a_reply_shows_an_account_without_credit():
    broke = error(400, "Your credit balance is too low to access the Anthropic API.")
    with LlmServer(lambda _: broke) as server:
        settings = config.load({"llm": {"url": server.url}}).llm
        assert services.language_model(settings).status == "ok"
        check = services.language_model(settings, full=True)
    assert check.status == "failed" and "Add credit" in check.cure


def test_a_sandbox_that_lets_a_program_out(monkeypatch):
    if not process.means().protects_files:
        pytest.skip("needs a sandbox")
    assert machine.sandbox(SandboxSettings()).status == "ok"
    monkeypatch.setattr(sandbox, "rules", lambda *_: contextlib.nullcontext(([], [])))
    check = machine.sandbox(SandboxSettings())
    assert check.status == "failed" and "wrote outside" in check.detail


def test_nodes_whose_versions_differ_are_named():
    check = machine.alike({"one": {"NCCL": "2.30.7", "CUDA": "13.0"}, "two": {"NCCL": "2.32.7", "CUDA": "13.0"}})
    assert (check.status, check.detail) == ("failed", "NCCL is 2.30.7 on node one, and 2.32.7 on node two")


def test_groups_cover_every_gpu_alone_and_like_nodes_together():
    gpus = {"a": (8, "H100"), "b": (4, "H100"), "c": (1, "A100")}
    sites = [Site(name, {"GPU": n, f"accelerator_type:{kind}": 1}, 80 << 30) for name, (n, kind) in gpus.items()]
    assert [places.alone(site).ranks for site in sites] == [8, 4, 8]
    assert places.together(sites) == [Place(("a", "b"), 4, 8)]


def test_nodes_with_the_same_gpu_are_tried_alone_only_once():
    uuids = {"a": ("x",), "b": ("x",), "c": ("y",), "d": (), "e": ()}
    sites = [Site(name, {"GPU": 1}, 80 << 30, own) for name, own in uuids.items()]
    assert "".join(site.id for site in places.stand_ins(sites).values()) == "aacde"


def test_the_file_has_no_secret_and_replaces_nothing(no_gpu, monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(Tour, "take", lambda *_, **__: None)
    monkeypatch.setenv("OPENAI_API_KEY", "sk-from-the-environment")
    monkeypatch.setenv("NCCL_PLUGIN_TOKEN", "token-of-a-plugin")
    monkeypatch.setenv("NCCL_IB_HCA", "mlx5_3")
    settings = {"llm": {"extra_body": {"user": "name-of-a-tenant"}}, "cluster": {"nccl_env": {"NCCL_SECRET": "pin"}}}
    (tmp_path / "config.yaml").write_text(json.dumps(settings))
    monkeypatch.chdir(tmp_path)
    with LlmServer(lambda _: error(400, "name-of-a-tenant, sk-from-the-environment, token-of-a-plugin")) as server:
        assert main(["doctor", "--full", "--llm", server.url, "--config", "config.yaml"]) == 2
    (file,) = tmp_path.glob("cuco-ray-doctor-*.json")
    text = file.read_text()
    assert not re.search('tenant|sk-from|of-a-plugin|"pin"', text + "".join(capsys.readouterr()))
    assert "answered 400" in json.loads(text)["checks"][-1]["detail"]
    assert json.loads(text)["environment"]["NCCL_IB_HCA"] == "mlx5_3"
    assert main(["doctor", "--full", "-o", str(file)]) == 2
    assert file.read_text() == text


@pytest.mark.gpu
@pytest.mark.ray
def test_a_machine_with_a_gpu_is_ready(tmp_path):
    diagnosis = diagnose(full=True, out=tmp_path)
    assert diagnosis.ready, diagnosis
    tried = ("host NCCL", "links", "LSA", "cuBLAS", "tile loop", "CUDA graph", "full check", "race check")
    assert {statuses(diagnosis.checks)[name] for name in tried} == {"ok"}
