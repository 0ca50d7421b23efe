"""examples/vllm's configs, with stand-in servers."""

import contextlib
from pathlib import Path

from cuco_ray import config
from tests.llm.test_managed import STAND_IN
from tests.llm.test_servers import use
from tests.llm_server import LlmServer
from tests.search.slow_path.world import World

EXAMPLES = Path(__file__).parents[2] / "examples" / "vllm"


def models_used(name, **llm):
    async def search(source, served):
        world = World(llm=source, served=served, tuning_trials=0)
        await world.search(8)
        return {child.model for child, verdict in world.rows[2:] if verdict.ok}

    return use(search, **config.load(EXAMPLES / name, {"llm": llm}).llm.model_dump())


def test_managed():
    assert models_used("managed.yaml", vllm=STAND_IN) == {"openai/gpt-oss-120b"}


def test_replicas():
    first, second = config.load(EXAMPLES / "replicas.yaml").llm.model
    with contextlib.ExitStack() as stack:
        urls = [stack.enter_context(LlmServer(models=[name])).url for name in (first, first, second)]
        assert models_used("replicas.yaml", url=urls) == {first, second}
