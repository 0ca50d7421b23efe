import re

import pytest

from cuco_ray.model.verdict import Verdict
from cuco_ray.search.protocols import Reply
from cuco_ray.search.slow_path.edits import apply_reply
from cuco_ray.search.slow_path.operators import OPERATORS
from cuco_ray.search.slow_path.operators.base import Operator
from tests.llm_server import edit
from tests.search.slow_path.world import SEED, Scripted, World, accepted


def test_a_new_operator_is_a_value_and_a_row(monkeypatch):
    shorten = Operator("shorten", "Shorten candidate {{ brief.parent.id }}.", edits=True, weight=100)
    monkeypatch.setitem(OPERATORS, shorten.name, shorten)
    llm = Scripted()
    world = World(llm=llm, candidates=6).run()
    child, verdict = next(row for row in world.rows if row[0].operator == "shorten")
    asked = next(prompt for prompt in llm.prompts if prompt.candidate == child.id).messages[-1]["content"]
    assert f"# Your task\n\nShorten candidate {child.parent}.\n" in asked
    assert "<<<<<<< SEARCH" in asked
    assert verdict.ok


def test_code_pasted_with_no_break_spaces_is_applied():
    reply = edit("  int gain = 1;", "  int gain = 2;").replace(" ", "\xa0")
    assert apply_reply(SEED, reply) == SEED.replace("gain = 1", "gain = 2")


@pytest.mark.parametrize("dear", ["diff", "rewrite"])
@pytest.mark.parametrize(("gain", "tokens"), [(0, 100), (5, 10_000)], ids=["fruitless", "wordy"])
def test_the_operator_that_gains_more_for_its_tokens_is_drawn_more(dear, gain, tokens):
    def answer(prompt):
        parent = int(re.findall(r"int gain = (\d+);", prompt.messages[-1]["content"])[-1])
        step, used = (gain, tokens) if prompt.purpose == dear else (5, 100)
        new = f"int gain = {parent + step}; int serial{prompt.candidate};"
        return Reply(edit(f"int gain = {parent};", new), reply_tokens=used)

    def judge(source):
        return accepted(1.01 ** int(re.search(r"int gain = (\d+);", source)[1]))

    even = {"explore_fraction": 0, "exploit": {"diff": 1, "rewrite": 1, "crossover": 0, "selection": 20}}
    settings = {"islands": 1, "tuning_trials": 0, "inspirations": 0, "schedule": even}
    drawn = [
        child.operator for child in World([SEED], judge, Scripted(answer), candidates=120, **settings).run().children
    ]
    assert drawn.count(dear) < 0.36 * len(drawn)


def test_a_name_that_the_simulator_does_not_know_gets_a_repair():
    def judge(source):
        unknown = Verdict.error("build", "unsupported", "'__syncthread' was not declared")
        return unknown if "SCRIPTED" in source else accepted(1)

    world = World([SEED], judge, Scripted(), islands=1, tuning_trials=0, candidates=4).run()
    assert world.children[1].operator == "repair"
    assert "__syncthread" in world.llm.prompts[1].messages[-1]["content"]
