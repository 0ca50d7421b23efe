import itertools
import random
import statistics

import pytest

from cuco_ray.model.candidate import Candidate
from cuco_ray.model.verdict import Verdict
from cuco_ray.search.slow_path import fingerprint
from cuco_ray.search.slow_path.population import Member
from cuco_ray.search.slow_path.tuner import Share, Tuner
from tests.search.slow_path.world import HARDWARE, SEED, World, accepted, knobs


def with_knobs_of(*sizes):
    return "".join(f"CUCO_KNOB(k{i}, 0, {', '.join(map(str, range(size)))});\n" for i, size in enumerate(sizes))


@pytest.mark.parametrize(("islands", "in_flight"), [(1, 1), (2, 5), (4, 16), (20, 3)])
def test_every_setting_is_tried_once_and_then_the_search_ends(islands, in_flight):
    world = World(islands=islands, in_flight=in_flight).run()
    assert len(world.children) == len(world.judged) == 4 * 3 - 1
    assert world.best == 1.5


def test_a_large_space_is_exhausted_too():
    world = World([with_knobs_of(8, 7, 7)], lambda source: accepted(1), candidates=1000, in_flight=3).run()
    assert len(world.children) == len(world.judged) == 8 * 7 * 7 - 1


def test_a_kernel_without_knobs_ends_the_search_at_once():
    assert World(["struct Kernel {};"]).run().children == []


def test_only_the_dimensions_that_a_source_honours_change():
    source = "CUCO_DIRECTIVE(lsa, cta, after, peer, 4096);\nconstexpr int chunk = Directive::granularity;"
    directives = [child.directive for child in World([source]).run().children]
    assert len({directive.granularity for directive in directives}) == len(directives) > 3
    assert {(d.backend, d.issuer, d.placement, d.sync_scope) for d in directives} == {("lsa", "cta", "after", "peer")}


def test_a_rebuilt_island_repeats_neither_a_verdict_nor_a_plan_in_flight():
    world = World().run(6)
    world.parked = [world.islands[index].ask(6 + index, 0.5) for index in range(2)]
    world.next_id = 8
    world.rebuild()
    world.in_flight = 8
    world.run()
    assert len({fingerprint(child.source) for child in world.children}) == len(world.children) == 11


def test_learning_beats_blind_sampling_on_a_small_budget():
    sizes = (5, 4, 6, 3, 4)

    def share_of_optimum(seed, strategy):
        rng = random.Random(seed)
        peak = [rng.randrange(size) for size in sizes]

        def judge(source):
            distance = sum(((x - p) / n) ** 2 for x, p, n in zip(knobs(source).values(), peak, sizes, strict=True))
            return accepted(1 / (1 + 3 * distance))

        world = World([with_knobs_of(*sizes)], judge, candidates=32, in_flight=2, strategy=strategy, seed=seed).run()
        return max(verdict.speedup for _, verdict in world.rows[1:])

    learnt, blind = (statistics.mean(share_of_optimum(s, way) for s in range(6)) for way in ("evolve", "best-of-n"))
    assert learnt > 0.93
    assert learnt > blind + 0.08


@pytest.mark.parametrize("bad", [Verdict.rejected("build", "compile error", "too big"), accepted(None)])
def test_a_value_that_gets_no_time_is_soon_avoided(bad):
    def judge(source):
        values = knobs(source)
        return bad if values["k0"] else accepted(1 + values["k1"] / 50 + values["k2"] / 70)

    world = World([with_knobs_of(2, 8, 8)], judge, candidates=32).run()
    assert sum(knobs(child.source)["k0"] for child in world.children) <= 7  # chance would give 15


def test_the_faster_of_two_starting_points_gets_most_trials():
    seeds = [with_knobs_of(9, 9) + name for name in ("slow", "fast")]
    world = World(seeds, lambda source: accepted(1.4 if "fast" in source else 0.7), candidates=60).run()
    counts = {
        name: len(list(group)) for name, group in itertools.groupby(sorted(c.source[-4:] for c in world.children))
    }
    assert counts["fast"] > 2 * counts["slow"] > 0


def test_a_seed_decides_the_search():
    def sources(seed):
        return World([SEED + with_knobs_of(5, 5)], seed=seed, candidates=12).run().judged

    assert sources(1) == sources(1) != sources(2)


def tuner_on_a_gpu(source):
    tuner = Tuner(source, HARDWARE.model_copy(update={"timing": "measured"}), Share())
    tuner.learn(Member(Candidate(id=1, origin="seed", source=source), accepted(1.5)))
    return tuner


def test_at_least_half_of_the_trials_in_flight_need_no_compiler():
    source = with_knobs_of(9, 9) + "Gemm<k0> gemm({.band = k1});"
    tuner, rng = tuner_on_a_gpu(source), random.Random(0)
    compiled = ["k0" in tuner.propose(number, source, rng, blind=False)[1] for number in range(2, 12)]
    assert 0 < sum(compiled) <= 5


def test_a_kernel_that_its_full_check_marks_down_no_longer_draws_the_trials():
    tuner = tuner_on_a_gpu(SEED)
    tuner.learn(Member(Candidate(id=1, origin="seed", source=SEED), accepted(0.9)))
    assert tuner.best == 0.9
