"""The life of the server's process, with tests/llm_server.py standing in for `vllm serve`."""

import asyncio
import subprocess
import sys

import psutil
import pytest

from cuco_ray.errors import SetupError
from tests import llm_server
from tests.backends.test_process import ends
from tests.llm.test_servers import use
from tests.search.slow_path.world import World

STAND_IN = {"command": [sys.executable, llm_server.__file__]}


def servers(parent=None):
    children = psutil.Process(parent).children(recursive=True)
    return [child for child in children if child.status() != "zombie" and child.cmdline()[2:3] == ["serve"]]


def test_the_server_is_started_replaced_when_it_dies_and_stopped(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "not-for-vllm")
    monkeypatch.setenv("TIKTOKEN_ENCODINGS_BASE", "/encodings")
    seen = []

    async def work(source, served):
        world = World(llm=source, served=served)
        await world.search(3)
        seen.extend(servers())
        assert [connection.laddr.ip for connection in seen[0].net_connections() if not connection.raddr] == [
            "127.0.0.1"
        ]
        assert "OPENAI_API_KEY" not in seen[0].environ()
        assert "TIKTOKEN_ENCODINGS_BASE" in seen[0].environ()
        seen[0].kill()
        await asyncio.sleep(0.1)
        await world.search(4)
        seen.extend(servers())
        return world

    world = use(work, "vllm:some/model", vllm=STAND_IN)
    assert [(child.model, verdict.stage) for child, verdict in world.rows[2:3]] == [("some/model", "time")]
    assert len(world.children) == 2
    assert_gone(seen)


def assert_gone(processes):
    assert [process for process in processes if not ends(process.pid)] == []


def test_the_server_dies_with_a_killed_parent():
    script = f"""
import asyncio
from cuco_ray.llm import open_source
from cuco_ray.model.settings.llm import LlmSettings
source = open_source(LlmSettings(url="vllm:", vllm={STAND_IN!r}))
print(asyncio.run(source.start()).models[0], flush=True)
input()
"""
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        assert b"/" in parent.stdout.readline()
        started = servers(parent.pid)
        parent.kill()
    assert started
    assert_gone(started)


@pytest.mark.parametrize(
    ("url", "vllm", "words"),
    [
        ("vllm:no/such-model", STAND_IN, r"(?s)exited with status 1.*not a valid model identifier"),
        ("vllm:m", {"command": ["no-such-vllm"]}, r"Install cuco-ray\[vllm\]"),
        ("vllm:m", {"command": ["sh", "-c", "sleep 60"], "start_seconds": 0.3}, "not ready after 0.3 s"),
    ],
)
def test_a_server_that_does_not_start_says_why(url, vllm, words):
    with pytest.raises(SetupError, match=words):
        use(None, url, vllm=vllm)
    assert servers() == []
