import asyncio
from pathlib import Path

import pytest

from cuco_ray.errors import InputError, SetupError
from cuco_ray.llm import Source, open_source
from cuco_ray.model.settings.llm import SCHEMES, LlmSettings, Scheme
from cuco_ray.search.protocols import Prompt, Reply, ReplyPending
from cuco_ray.store import folder as store
from tests.llm_server import harmless_edit
from tests.search.slow_path.world import SERVED, World


def opened(url):
    source = open_source(LlmSettings(url=url))
    return {"llm": source, "served": asyncio.run(source.start())}


def reply_to(prompt):
    return prompt.with_name(prompt.name.replace(".prompt.", ".reply."))


def unanswered(folder):
    return [prompt for prompt in sorted(folder.glob("*.prompt.md")) if not reply_to(prompt).exists()]


def answer(prompts):
    for prompt in prompts:
        reply_to(prompt).write_text(harmless_edit(prompt.read_text()))


@pytest.mark.parametrize("islands", [1, 3])
def test_rounds_of_varied_prompts_follow_the_tuning_and_survive_a_move(tmp_path, islands):
    here, there = tmp_path / "mail, box", tmp_path / "elsewhere"
    world = World(**opened(f"dir:{here}"), islands=islands, in_flight=4, candidates=500).run()
    first = unanswered(here)
    assert len({prompt.read_text() for prompt in first}) == len(world.parked) == 8
    assert min(plan.id for plan in world.parked) > max(child.id for child in world.children)

    world.rebuild()
    assert len(world.run().parked) == 8
    assert unanswered(here) == first

    answer(first[:6])
    here.rename(there)
    world.llm = opened(f"dir:{there}")["llm"]
    world.rebuild()
    world.run()
    assert [verdict.ok for child, verdict in world.rows if child.origin == "llm"] == [True] * 6
    second = unanswered(there)
    assert [prompt.name for prompt in second[:2]] == [prompt.name for prompt in first[6:]]
    assert len(second) == 8
    assert "a scripted idea" in second[-1].read_text()


def test_tuning_leaves_room_for_a_round(tmp_path):
    assert len(World(**opened(f"dir:{tmp_path}"), candidates=12).run().parked) == 8


def test_a_reply_is_taken_in_any_encoding_and_only_for_its_own_prompt(tmp_path):
    mailbox = opened(f"dir:{tmp_path}")["llm"]

    def ask(text, candidate=7):
        return asyncio.run(mailbox.complete(Prompt("diff", ({"role": "user", "content": text},), candidate=candidate)))

    with pytest.raises(ReplyPending):
        ask("one")
    reply = reply_to(unanswered(tmp_path)[0])
    reply.touch()
    with pytest.raises(ReplyPending):
        ask("one")
    reply.write_text("draft</think>größer\r\n", encoding="utf-16")
    assert ask("one").text == "größer\n"
    for other in (("two",), ("one", 8)):
        with pytest.raises(ReplyPending):
            ask(*other)


def test_a_mailbox_that_cannot_be_made_fails_at_the_start(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(SetupError, match="another folder"):
        opened(f"dir:{tmp_path / 'file'}")


def test_a_reply_under_another_name_is_pointed_out_and_a_huge_one_refused(tmp_path):
    folder, prompt = opened(f"dir:{tmp_path}")["llm"], Prompt("diff", ({"role": "user", "content": "one"},))
    with pytest.raises(ReplyPending):
        asyncio.run(folder.complete(prompt))
    reply = reply_to(unanswered(tmp_path)[0])
    Path(f"{reply}.txt").write_text("a" * (2 << 20))
    with pytest.raises(InputError, match=r"reply\.md\.txt looks like a reply"):
        asyncio.run(folder.complete(prompt))
    Path(f"{reply}.txt").rename(reply)
    with pytest.raises(InputError, match="limit of 1024 KiB"):
        asyncio.run(folder.complete(prompt))


def test_a_replay_gives_the_same_kernels_whatever_the_seed_and_the_islands():
    recorded = Path(__file__).parents[2] / "examples/replay/run"
    replay = World(**opened(f"replay:{recorded}"), seed=5, islands=3, in_flight=4, tuning_trials=0).run(12)
    replay.rebuild()
    with store.read(recorded) as run:
        written = sorted(trial.candidate.source for trial in run.trials() if trial.candidate.origin == "llm")
    assert sorted(child.source for child in replay.run().children if child.origin == "llm") == written


class Echo(Source):
    async def start(self):
        return SERVED

    async def complete(self, prompt):
        return Reply(harmless_edit(prompt.messages[-1]["content"]), self.settings.target)


def test_a_new_source_is_a_class_and_a_row(monkeypatch):
    monkeypatch.setitem(SCHEMES, "echo", Scheme(f"{__name__}:Echo"))
    world = World(**opened("echo:mine"), candidates=6).run()
    assert [verdict.ok for child, verdict in world.rows if child.origin == "llm"] == [True] * 4
