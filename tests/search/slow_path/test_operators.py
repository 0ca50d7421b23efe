from cuco_ray.search.slow_path.edits import apply_reply
from cuco_ray.search.slow_path.operators import OPERATORS
from cuco_ray.search.slow_path.operators.base import Operator
from tests.llm_server import edit
from tests.search.slow_path.world import SEED, Scripted, World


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
