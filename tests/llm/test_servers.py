import asyncio
import contextlib
import email.utils
import os
import socket
import threading
import time

import psutil
import pytest
from pydantic import ValidationError

from cuco_ray.errors import SetupError
from cuco_ray.llm import open_source, replica
from cuco_ray.model.settings.llm import LlmSettings
from cuco_ray.search.protocols import Prompt, PromptRefused
from tests.llm_server import LlmServer, Response, completion, edit, error
from tests.search.slow_path.world import World

PROMPT = Prompt("diff", ({"role": "user", "content": "hello"},), temperature=0.5)
DRAFT, FINAL, FENCE = edit("a", "draft"), edit("a", "final"), "```cuda\nint wait;\n```\n"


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
        (completion(None, reasoning=f"Let me see.\n{FINAL}"), FINAL, False),
        (completion("", reasoning_content=f"{DRAFT}Wait, no.\n{FINAL}It overlaps."), f"{FINAL}It overlaps.", False),
        (
            completion(None, reasoning=f"{FINAL}Then the wait for rank 0.\n{FENCE}"),
            f"{FINAL}Then the wait for rank 0.\n{FENCE}",
            False,
        ),
        (completion(None, reasoning='So:\n{"idea": "a"}'), '{"idea": "a"}', False),
        (completion(None, reasoning=f"{DRAFT}Hmm, but that would race."), "", False),
        (completion(None, reasoning=f"{FENCE}Is the flag reset?"), "", False),
        (completion(None, reasoning=f"{FENCE}Now the second rank must"), "", False),
        (completion(None, "length", reasoning=DRAFT), "", True),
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
    assert [request["max_tokens"] for request in server.requests] == [1]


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


def test_the_default_key_and_account_go_only_to_this_machine_and_a_401_says_so(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "the-right-key")
    monkeypatch.setenv("OPENAI_ORG_ID", "org-mine")
    with LlmServer(in_turn("hi"), key="the-right-key") as server:
        ask(server.url)
        assert "org-mine" in str(server.headers)
        server.headers.clear()
        monkeypatch.setattr(replica, "_is_this_machine", lambda url: False)  # as if it stood elsewhere
        monkeypatch.setenv("no_proxy", "*")
        with pytest.raises(SetupError, match=r"(?s)401.*No key was sent.*llm.api_key_env"):
            ask(server.url)
        assert "the-right-key" not in str(server.headers)
        assert ask(server.url, api_key_env="OPENAI_API_KEY").text == "hi"
        assert "org-mine" not in str(server.headers)


@pytest.mark.parametrize(
    ("url", "trusted"),
    [
        ("https://api.openai.com/v1", True),
        ("http://localhost:8000", True),
        ("http://[::1]:8000", True),
        ("http://api.openai.com/v1", False),
        ("https://api.openai.com.example/v1", False),
        ("https://notapi.openai.com/v1", False),
        ("http://127.0.0.1.example/v1", False),
    ],
)
def test_who_gets_the_default_key(url, trusted):
    assert (replica._is_openai(url) or replica._is_this_machine(url)) == trusted


@pytest.mark.parametrize(
    "listing",
    [Response("", 401), Response("", 403), Response({"data": [{"id": "another"}]}), Response([{"id": "another"}])],
)
def test_a_model_that_answers_need_not_be_listed(listing):
    class Restricted(LlmServer):
        def answer(self, path, *rest):
            return listing if path.endswith("/models") else super().answer(path, *rest)

    with Restricted(in_turn("hi")) as server:
        assert ask(server.url, model="test-model").text == "hi"


@pytest.mark.parametrize(
    ("body", "cure"),
    [
        ({"error": {"type": "invalid_request_error", "message": "Your credit balance is too low."}}, "Add credit"),
        ({"error": {"code": "billing_hard_limit_reached", "message": "Limit reached"}}, "Add credit"),
        ([{"error": {"code": 400, "message": "API key expired. Please renew the API key."}}], "api_key_env"),
    ],
)
def test_an_account_that_stops_working_stops_the_run(body, cure):
    with LlmServer(in_turn("hi", Response(body, 400))) as server, pytest.raises(SetupError, match=cure):
        ask(server.url, times=2)


def test_a_request_above_a_minutes_quota_is_not_sent_again():
    said = "Request too large for test-model on tokens per min (TPM): Limit 30000, Requested 45000."
    with LlmServer(in_turn(error(429, said))) as server, pytest.raises(SetupError, match=r"llm\.context_tokens"):
        ask(server.url)
    assert len(server.requests) == 1


def test_thinking_that_only_the_total_holds_is_counted():
    response = completion("hi")
    response.body["usage"]["total_tokens"] = 5000
    with LlmServer(in_turn(response)) as server:
        assert ask(server.url).reply_tokens == 4000


@pytest.mark.parametrize("megabytes", [2, 40])
def test_a_huge_reply_is_refused(megabytes):
    with LlmServer(in_turn("a" * (megabytes << 20))) as server, pytest.raises(PromptRefused, match="limit of 1 MiB"):
        ask(server.url)


@pytest.mark.timeout(30)
def test_the_deadline_is_for_the_whole_reply():
    def trickle(listener):
        with listener.accept()[0] as client, contextlib.suppress(OSError):
            client.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 999\r\n\r\n")
            for _ in range(999):
                client.sendall(b" ")
                time.sleep(0.05)

    async def chat(port):
        server = replica.Replica(f"http://127.0.0.1:{port}", LlmSettings(reply_seconds=0.5))
        try:
            await server.chat({"model": "m"})
        finally:
            await server.close()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=trickle, args=(listener,), daemon=True).start()
        with pytest.raises(replica.Unreachable, match="in time"):
            asyncio.run(chat(listener.getsockname()[1]))


def test_the_connection_is_kept_alive_while_a_model_thinks():
    def idle_seconds(_):
        (ours,) = (one for one in psutil.Process().net_connections() if one.raddr[1:] == (server.server_port,))
        with socket.socket(fileno=os.dup(ours.fd)) as client:
            on = client.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
            return str(on and client.getsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE))

    with LlmServer(idle_seconds) as server:
        assert ask(server.url).text == "60"
