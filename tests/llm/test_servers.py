import asyncio
import email.utils
import time

import pytest
from pydantic import ValidationError

from cuco_ray.errors import SetupError
from cuco_ray.llm import open_source
from cuco_ray.model.settings.llm import LlmSettings
from cuco_ray.search.protocols import Prompt, PromptRefused
from tests.llm_server import LlmServer, Response, completion, edit, error
from tests.search.slow_path.world import World

PROMPT = Prompt("diff", ({"role": "user", "content": "hello"},), temperature=0.5)


def use(work, url, **settings):
    async def session():
        source = open_source(LlmSettings(url=url, **settings))
        try:
            return await work(source, await source.start())
        finally:
            await source.close()

    return asyncio.run(session())


def ask(url, prompt=PROMPT, times=1, **settings):
    async def work(source, served):
        return [await source.complete(prompt) for _ in range(times)][-1]

    return use(work, url, **settings)


def in_turn(*responses):
    left = list(responses)
    return lambda request: left.pop(0) if len(left) > 1 else left[0]


def test_a_reply_is_counted_and_priced():
    with LlmServer(in_turn("hi")) as server:
        reply = ask(server.url.removesuffix("/v1"), prices={"test-model": {"prompt": 2, "reply": 10}})
    assert (reply.text, reply.model, reply.prompt_tokens, reply.reply_tokens) == ("hi", "test-model", 1000, 100)
    assert reply.cost == pytest.approx(0.003)


@pytest.mark.parametrize(
    ("response", "text", "truncated"),
    [
        (completion(None, reasoning="answer"), "answer", False),
        (completion(None, reasoning_content="answer"), "answer", False),
        (completion("answer", reasoning="thoughts"), "answer", False),
        (completion([{"type": "text", "text": "answer"}]), "answer", False),
        (completion(f"Perhaps\n{edit('a', 'draft')}</think>answer"), "answer", False),
        (completion("<think>a</think>answer"), "answer", False),
        (completion(f"<think>Perhaps\n{edit('a', 'draft')}"), "", True),
        (completion("answ", "length"), "answ", True),
        (completion(None), "", False),
        (completion("a\ud800\0"), "a?", False),
    ],
)
def test_only_the_answer_counts(response, text, truncated):
    with LlmServer(in_turn(response)) as server:
        reply = ask(server.url)
    assert (reply.text, reply.truncated) == (text, truncated)


@pytest.mark.parametrize("name", ["temperature", "top_p", "response_format", "max_tokens"])
def test_each_parameter_can_be_left_out_and_is_once_rejected(name):
    prompt = Prompt("directive", PROMPT.messages, temperature=0.5, schema={"type": "object"})
    with LlmServer(
        lambda request: error(400, f"Unsupported parameter: '{name}'") if name in request else "hi"
    ) as server:
        assert ask(server.url, prompt, times=2, top_p=0.9).text == "hi"
        ask(server.url, prompt, top_p=0.9, omit=[name])
    assert [name in request for request in server.requests] == [True, False, False, False]
    assert len(server.requests[-1]) == len(server.requests[0]) - 1


def test_max_tokens_takes_the_name_that_the_server_wants():
    refusal = error(400, "'max_tokens' is not supported with this model. Use 'max_completion_tokens' instead.")
    with LlmServer(in_turn(refusal, "hi")) as server:
        ask(server.url, max_tokens=99)
    assert server.requests[1]["max_completion_tokens"] == 99


def test_a_reply_gets_the_room_that_is_left_and_an_overlong_prompt_is_refused():
    def prompt(tokens):
        return Prompt("diff", ({"role": "user", "content": "four" * tokens},))

    with LlmServer(in_turn("hi"), context=1000) as server:
        assert ask(server.url, prompt(900), max_tokens=500).text == "hi"
        assert ask(server.url, prompt(10)).text == "hi"
        with pytest.raises(PromptRefused, match="maximum context length"):
            ask(server.url, prompt(1100))


@pytest.mark.parametrize("as_date", [False, True])
def test_retry_after_is_honoured(as_date):
    times = []

    def respond(request):
        times.append(time.monotonic())
        after = email.utils.formatdate(time.time() + 2, usegmt=True) if as_date else "1"
        return error(429, "slow down", headers={"Retry-After": after}) if len(times) == 1 else "hi"

    with LlmServer(respond) as server:
        assert ask(server.url).text == "hi"
    assert times[1] - times[0] >= 0.99


def test_an_outage_spends_no_candidates():
    async def search(source, served):
        world = World(llm=source, served=served, candidates=3)
        await world.search()
        return world

    answer = edit("int gain = 1;", "int gain = 2;")
    with LlmServer(in_turn(error(503, "loading"), Response("<html>"), error(500, "oops"), answer)) as server:
        world = use(search, server.url, declare="inline")
    assert len(server.requests) == 4
    assert [verdict.status for _, verdict in world.rows] == ["ok"] * 3


def test_a_lasting_outage_backs_off_and_then_stops_the_run():
    with LlmServer(in_turn(error(502, "bad gateway"))) as server, pytest.raises(SetupError, match=r"(?s)502.*Resume"):
        ask(server.url, retry_seconds=1)
    assert 2 <= len(server.requests) <= 4


def test_a_reply_that_never_comes_times_out():
    with LlmServer(delay=5) as server, pytest.raises(SetupError, match=r"(?i)No answer.*time"):
        ask(server.url, reply_seconds=0.2, retry_seconds=0)


@pytest.mark.timeout(30)
def test_a_long_pause_can_be_cancelled():
    async def interrupt(source, served):
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(source.complete(PROMPT), 0.5)

    with LlmServer(in_turn(error(429, "later", headers={"Retry-After": "300"}))) as server:
        use(interrupt, server.url)
    assert len(server.requests) <= 1


def test_replicas_share_the_load_and_cover_for_each_other():
    with LlmServer(in_turn("hi"), delay=0.05) as one, LlmServer(in_turn("hi"), delay=0.05) as other:

        async def work(source, served):
            await asyncio.gather(*(source.complete(PROMPT) for _ in range(8)))
            assert len(one.requests) == len(other.requests) == 4
            one.__exit__()
            await asyncio.gather(*(source.complete(PROMPT) for _ in range(8)))

        use(work, f"{one.url},{other.url}")
    assert len(other.requests) == 12


def test_each_model_goes_to_the_server_that_has_it():
    with LlmServer(in_turn("A"), models=["a"]) as one, LlmServer(in_turn("B"), models=["b"], context=30000) as other:

        async def work(source, served):
            assert served.context_tokens == 30000
            return [(await source.complete(Prompt("diff", PROMPT.messages, name))).text for name in ("b", "a", "gone")]

        assert use(work, [one.url, other.url], model="a,b") == ["B", "A", "A"]


def test_a_wrong_url_key_or_model_fails_at_the_start_with_the_cure(monkeypatch):
    def start(url, **settings):
        with pytest.raises(SetupError) as caught:
            use(None, url, **settings)
        return str(caught.value)

    monkeypatch.setenv("OPENAI_API_KEY", "the-right-key")
    with LlmServer(models=["coder-7b", "coder-32b"], key="the-right-key") as server:
        assert "Did you mean 'coder-32b'?" in start(server.url, model="coder-32")
        assert "Choose with --model" in start(server.url)
        assert "/v1" in start(server.url + "/nope").splitlines()[1]
        assert "$OTHER_KEY is not set" in start(server.url, api_key_env="OTHER_KEY")
        monkeypatch.setenv("OPENAI_API_KEY", "a-wrong-key")
        assert "$OPENAI_API_KEY was refused" in start(server.url)
    assert "Start the server" in start(server.url)
    assert server.requests == []


def test_a_gateway_without_a_list_of_models_is_asked_for_the_named_one():
    class Gateway(LlmServer):
        def answer(self, path, *rest):
            return Response("", 404) if path.endswith("/models") else super().answer(path, *rest)

    with Gateway(in_turn("hi")) as server:
        assert ask(server.url, model="test-model").text == "hi"
        for model in ((), "other"):
            with pytest.raises(SetupError, match="--model"):
                use(None, server.url, model=model)


def test_a_request_that_can_never_work_stops_the_run_and_hides_the_key(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-very-secret")
    with LlmServer(in_turn(error(400, "sk-very-secret: odd field"))) as server, pytest.raises(SetupError) as caught:
        ask(server.url, extra_body={"odd": 1})
    assert "[key]: odd field" in str(caught.value)
    assert server.requests[0]["odd"] == 1


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"url": "localhost:8000"}, "must be http://"),
        ({"url": "http://me:secret@127.0.0.1/v1"}, "api_key_env"),
        ({"url": "http://127.0.0.1:port/v1"}, "Port"),
        ({"url": ["dir:a", "dir:b"]}, "only http URLs"),
        ({"model": "m"}, "needs a source"),
    ],
)
def test_settings_that_cannot_work_are_refused(settings, words):
    with pytest.raises(ValidationError, match=words):
        LlmSettings(**settings)
