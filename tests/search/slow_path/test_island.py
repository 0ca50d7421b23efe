import json
import pickle
import re
from collections import Counter

import pytest

from cuco_ray.errors import SetupError
from cuco_ray.model.candidate import Candidate
from cuco_ray.model.settings.search import Schedule
from cuco_ray.model.source import read_directive
from cuco_ray.model.verdict import Verdict
from cuco_ray.search.blocks import START
from cuco_ray.search.protocols import PromptRefused, Reply
from tests.llm_server import DECLARATION, edit, harmless_edit
from tests.search.slow_path.world import SEED, SERVED, Scripted, World, accepted, by_knobs, knobs

PLAIN = re.sub(r"CUCO_KNOB.*\n", "", SEED)


def task(prompt):
    return prompt.messages[-1]["content"]


def gain(source):
    return int(re.findall(r"gain = (\d+)", source)[-1])


def by_gain(source):
    return accepted(1 + gain(source) / 100)


def climb(prompt):
    """Improves its parent by one step."""
    return harmless_edit(task(prompt)).replace(f"gain = {gain(task(prompt))};", f"gain = {gain(task(prompt)) + 1};")


def add(world, source, verdict, island=0):
    child = Candidate(id=world.next_id, island=island, origin="llm", directive=read_directive(source), source=source)
    world.next_id += 1
    world.tell(child, verdict)
    return child


def test_evolution_builds_on_its_gains_and_best_of_n_does_not():
    evolved = World([PLAIN], by_gain, Scripted(climb), candidates=60).run()
    control = World([PLAIN], by_gain, Scripted(climb), candidates=60, strategy="best-of-n").run()
    assert evolved.best > 1.1
    assert control.best == 1.02
    assert {(child.parent, child.operator) for child in control.children} == {(1, "rewrite")}
    assert not any("search has found" in task(prompt) for prompt in control.llm.prompts)


def test_a_child_joins_its_parents_island():
    world = World(llm=Scripted(), islands=4, migrants=0, in_flight=6, candidates=120).run()
    home = {candidate.id: candidate.island for candidate, _ in world.rows}
    assert all(home[child.parent] in (None, child.island) for child in world.children)
    assert min(Counter(child.island for child in world.children)[index] for index in range(4)) > 20
    for island in world.islands:
        assert {member.candidate.island for member in island.population.members} == {None, island.index}


def test_the_best_migrate_round_the_ring_at_intervals():
    world = World([PLAIN], by_gain, Scripted(), islands=3, migration_interval=2, migrants=1)
    star = add(world, PLAIN + "star", accepted(2))
    add(world, PLAIN + "dim", accepted(1.5))
    for turn in range(2):
        assert not world.islands[1].population.get(star.id)
        for island in (1, 2):
            add(world, f"{PLAIN} own{island}{turn}", accepted(1), island)
    assert [bool(island.population.get(star.id)) for island in world.islands] == [True, True, False]
    assert not world.islands[1].population.get(star.id + 1)


def test_the_champion_and_the_best_of_each_directive_are_never_lost():
    world = World([PLAIN], by_gain, Scripted(), islands=1, population=2)
    champion = add(world, PLAIN + "champion", accepted(1.5))
    rare = add(world, PLAIN.replace("after", "fused"), accepted(0.2))
    for number in range(50):
        add(world, f"{PLAIN} lucky{number}", accepted(2 + number, "quick"))
    population = world.islands[0].population
    assert population.champion.id == champion.id
    assert population.archive()["lsa", "cta", "fused", "peer"].id == rare.id
    assert len(population.members) == 6  # and the two starting points


def test_a_deeper_verdict_replaces_the_first():
    world = World([PLAIN], by_gain, Scripted(), islands=1)
    child = add(world, PLAIN + "racy", accepted(3))
    world.tell(child, Verdict.error("check", "machine", "the GPU fell off the bus"))
    assert world.islands[0].population.champion.id == child.id
    world.tell(child, Verdict.rejected("check", "race", "it shows in the long run"))
    assert world.islands[0].population.champion.id == 1


def test_a_failure_has_no_score_and_an_untimed_kernel_ranks_last():
    world = World([PLAIN], by_gain, Scripted(), islands=1)
    hung = add(world, PLAIN + "hung", Verdict.rejected("check", "hang", "timed out"))
    untimed = add(world, PLAIN + "gin", accepted(None))
    population = world.islands[0].population
    assert population.get(hung.id) is None
    assert population.members[-1].id == untimed.id


def test_a_rejected_kernel_gets_a_bounded_repair_and_warns_later_prompts():
    def judge(source):
        return (
            Verdict.rejected("build", "compile error", "line 3: no such thing") if "SCRIPTED" in source else accepted(1)
        )

    world = World([PLAIN], judge, Scripted(), islands=1, repairs=2, candidates=8).run()
    assert [child.operator == "repair" for child in world.children] == [False, True, True] * 2
    assert [child.parent for child in world.children] == [1, 2, 3, 1, 5, 6]
    repair, later = task(world.llm.prompts[1]), task(world.llm.prompts[3])
    assert "SCRIPTED" in repair
    assert "line 3: no such thing" in repair
    assert "3 compile error" in later
    assert later.count("line 3: no such thing") == 1


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        (edit("int gain = 1;", "int gain = 2;") + edit("absent", "x"), "no match"),
        (edit("int gain = 1;", "int  gain = 1;  // faster"), "duplicate"),
        (Reply(edit("int gain = 1;", "int gain = 2;"), truncated=True), "truncated"),
    ],
)
def test_a_reply_without_a_new_kernel_reaches_no_judge(reply, cause):
    world = World([PLAIN], by_gain, Scripted(lambda prompt: reply), candidates=5).run()
    assert world.judged == []
    assert {(verdict.stage, verdict.cause, verdict.speedup) for _, verdict in world.rows[2:]} == {
        ("propose", cause, None)
    }
    assert cause in task(world.llm.prompts[-1])


def test_a_good_structure_is_not_lost_to_a_bad_knob():
    def answer(prompt):
        return edit("int gain = 1;", "int gain = 1;\nCUCO_KNOB(chunk, 1, 1, 2, 3);") if prompt.candidate == 2 else ""

    def judge(source):
        return accepted({None: 1.0, 1: 0.6, 2: 1.3, 3: 1.3}[knobs(source).get("chunk")])

    world = World([PLAIN], judge, Scripted(answer), islands=1, candidates=10).run()
    assert world.islands[0].population.champion.candidate.origin == "knobs"
    assert world.best == 1.3


def test_the_llm_gets_at_least_half_of_the_budget():
    origins = Counter(child.origin for child in World(llm=Scripted(), in_flight=4, candidates=42).run().children)
    assert origins["llm"] >= 20
    assert origins["knobs"] >= 10


def test_the_directive_is_declared_through_a_schema_before_the_code():
    def answer(prompt):
        return json.dumps(DECLARATION) if prompt.schema else edit("int gain = 1;", "int gain = 2;")

    world = World(
        [PLAIN], by_gain, Scripted(answer), SERVED.model_copy(update={"structured": True}), candidates=3
    ).run()
    first, second = world.llm.prompts
    assert first.schema["properties"]["backend"]["enum"] == ["lsa"]
    assert "CUCO_DIRECTIVE(lsa, cta, fused, peer, 4096)" in task(second)
    assert first.messages[0] == second.messages[0]
    assert world.children[0].idea == DECLARATION["idea"]


def test_exploration_is_steered_to_untried_directives_and_then_cools():
    hot, cold = {"novelty": 1, "temperatures": [0.9]}, {"novelty": 0, "temperatures": [0.1]}
    schedule = Schedule(explore_fraction=0.4, explore=hot, exploit=cold)
    world = World([PLAIN], by_gain, Scripted(), schedule=schedule, candidates=50).run()
    assert all(plan.temperature == (0.9 if plan.id < 20 else 0.1) for plan in world.plans)
    steered = {plan.id: found for plan in world.plans if (found := re.findall(r"Nobody has tried ([^.]*)", plan.task))}
    assert len(steered) > 5
    assert max(steered) < 20
    assert ["backend lsa, issuer cta, placement after with sync scope peer"] not in steered.values()


def test_a_schedule_can_be_replaced_in_mid_run():
    world = World([PLAIN], by_gain, Scripted(), islands=1).run(6)
    world.islands[0].schedule = Schedule(explore_fraction=0, exploit={"diff": 0, "rewrite": 0, "crossover": 1})
    crosses = world.run(12).plans[4:]
    assert all(
        plan.operator == "crossover" and f"other parent: candidate {plan.mate}," in plan.task for plan in crosses
    )


def test_lessons_are_renewed_and_outlive_a_rebuild():
    def answer(prompt):
        lessons = f'"lessons": "learnt by {prompt.candidate}", ' if '"lessons"' in task(prompt) else ""
        return harmless_edit(task(prompt)).replace('"idea"', f'{lessons}"idea"')

    world = World([PLAIN], by_gain, Scripted(answer), lessons_interval=3).run(11)
    assert [child.id for child in world.children if child.lessons] == [5, 9]
    world.rebuild()
    assert "Lessons so far: learnt by 9" in world.run(12).plans[-1].task


def test_the_bandit_prefers_the_model_that_delivers_and_survives_a_new_list():
    llm = Scripted(lambda prompt: climb(prompt) if prompt.model != "poor" else "no idea")
    world = World([PLAIN], by_gain, llm, SERVED.model_copy(update={"models": ("poor", "good")})).run(60)
    counts = Counter(child.model for child in world.children)
    assert counts["good"] > 3 * counts["poor"] > 0
    world.served = SERVED.model_copy(update={"models": ("new",)})
    world.rebuild()
    assert [child.model for child in world.run(70).children[-10:]] == ["new"] * 10


def test_a_model_that_refuses_every_prompt_loses_its_share():
    def answer(prompt):
        if prompt.model == "small":
            raise PromptRefused("too long")
        return climb(prompt)

    world = World([PLAIN], by_gain, Scripted(answer), SERVED.model_copy(update={"models": ("small", "big")})).run(30)
    assert 0 < sum(verdict.status == "error" for _, verdict in world.rows) < 8


def test_a_rebuilt_island_asks_what_the_lost_one_would_have():
    def judge(source):
        return (
            Verdict.rejected("check", "hang", "stuck") if re.search(r"SCRIPTED \d*[05]\n", source) else by_knobs(source)
        )

    world = World(judge=judge, llm=Scripted(), migration_interval=5, candidates=200).run(80)
    originals = world.islands
    world.rebuild()
    for step in range(4):
        for old, new in zip(originals, world.islands, strict=True):
            assert old.ask(100 + step, 0.5) == new.ask(100 + step, 0.5)


def test_an_island_stays_small():
    def size(world):
        island = world.islands[0]
        return len(pickle.dumps([island.population.members, island._breeder._experience])), len(island._tuning._tuners)

    world = World(llm=Scripted(), islands=1, population=8, in_flight=4, candidates=1000)
    early, _ = size(world.run(150))
    late, tuners = size(world.run(600))
    assert late < 1.5 * early
    assert tuners < 60


def test_without_a_starting_point_the_baseline_is_the_parent():
    world = World([], lambda source: accepted(0.5), Scripted(), candidates=3).run()
    assert world.children[0].parent == 0
    assert world.plans[0].source.startswith(START)
    assert world.rows[-1][1].ok


def test_prompts_fit_the_context_and_share_their_start():
    sizes = []
    for context in (65536, 6000, 3000):
        served = SERVED.model_copy(update={"context_tokens": context, "reply_tokens": context // 3})
        prompts = World(llm=Scripted(), served=served, candidates=40).run().llm.prompts
        assert len({prompt.messages[0]["content"] for prompt in prompts}) == 1
        sizes.append(max(sum(len(message["content"]) for message in prompt.messages) for prompt in prompts))
        assert sizes[-1] / 2.8 <= context - context // 3
    assert sizes == sorted(sizes, reverse=True)


def test_a_context_too_small_for_the_seed_stops_the_run_with_the_cure():
    served = SERVED.model_copy(update={"context_tokens": 512, "reply_tokens": 128})
    with pytest.raises(SetupError, match="longer context"):
        World([PLAIN + "// padding\n" * 300], llm=Scripted(), served=served).run()
