"""A real server and a real, tiny model. It seldom writes a valid edit, so this tests the plumbing and never quality."""

import os

import pytest

from cuco_ray.search.protocols import Prompt, PromptRefused
from cuco_ray.search.slow_path.declaration import read_declaration
from tests.llm.real import serving
from tests.llm.test_servers import use
from tests.search.slow_path.world import World

SERVER, MODEL = os.environ.get("CUCO_RAY_TEST_LLAMA_SERVER"), os.environ.get("CUCO_RAY_TEST_GGUF")

pytestmark = pytest.mark.skipif(not (SERVER and MODEL), reason="needs llama.cpp and a model: run `. .ci/llama` first")


@pytest.fixture(scope="module")
def url():
    command = [SERVER, "--model", MODEL, "--ctx-size", "2048", "--parallel", "1", "--threads", "1", "--offline"]
    # Builds for any x86 convert float16 in software, which makes the default cache slow.
    command += ["--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off"]
    with serving(command, seconds=120) as address:
        yield address


class Listening:
    def __init__(self, source):
        self.source, self.heard = source, []

    async def complete(self, prompt):
        self.heard.append((prompt, await self.source.complete(prompt)))
        return self.heard[-1][1]


def test_a_search_gets_declarations_that_fit_the_schema_and_a_verdict_for_each_reply(url):
    async def search(source, served):
        assert served.context_tokens == 2048
        world = World(llm=Listening(source), served=served, candidates=4)
        await world.search()
        return world

    world = use(search, url, model="any name", max_tokens=250, extra_body={"seed": 1})
    assert [child.origin for child in world.children] == ["llm", "llm"]
    assert all(verdict.status != "error" for _, verdict in world.rows)
    assert all(reply.text and 200 < reply.prompt_tokens < 2048 - 250 for _, reply in world.llm.heard)
    declared = [read_declaration(reply.text) for prompt, reply in world.llm.heard if prompt.schema]
    assert [declaration.directive.backend for declaration in declared] == ["lsa", "lsa"]


def test_the_model_makes_sense_and_limits_are_reported(url):
    async def work(source, served):
        def ask(text):
            return source.complete(Prompt("diff", ({"role": "user", "content": text},), temperature=0))

        assert "Paris" in (await ask("What is the capital of France?")).text
        assert (await ask("Write a long story about a fox.")).truncated
        with pytest.raises(PromptRefused, match="context"):
            await ask("word " * 3000)

    use(work, url, max_tokens=16)
