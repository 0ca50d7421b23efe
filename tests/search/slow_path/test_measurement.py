"""What a search does with a kernel's profile."""

import pytest

from cuco_ray.config import Config
from cuco_ray.model.candidate import Candidate
from cuco_ray.model.profile import BaselineTimes, Bound, Diagnosis, Profile
from cuco_ray.model.served import Served
from cuco_ray.model.settings.search import SearchSettings
from cuco_ray.model.verdict import Verdict
from cuco_ray.run.ledger import Ledger
from cuco_ray.search.slow_path.island import Island
from tests.report import runs

SERVED = Served(models=("m",), context_tokens=1 << 20, reply_tokens=0)
SOURCE = "CUCO_KNOB(threads, {}, 128, 256, 512);\nCUCO_KERNEL(Kernel)\n"


def profiled(speedup):
    """The baseline takes 90 µs, and the bound is 45."""
    flaws = [Diagnosis(flaw=f, finding=f"{f}.", evidence="Seen.", suggestion="Mend.", cost_us=1) for f in "AB"]
    profile = Profile(
        timing="measured",
        topology="",
        shape="default",
        baseline=BaselineTimes(total_us=90, compute_us=45, comm_us=45),
        bound=Bound(arithmetic_us=40, memory_us=1, link_us=1, latency_us=5),
        share_of_bound=speedup / 2,
        diagnoses=flaws,
    )
    return runs.accepted(speedup).model_copy(update={"profile": profile})


def prompts(journal, progress, index=0, batch=None, tuned=1.2, **settings):
    schedule = {"explore_fraction": 0.4, "exploit": {"novelty": 0}}
    settings = SearchSettings(tuning_trials=0, schedule=schedule, **settings)
    served = SERVED.model_copy(update={"batch": batch})
    island = Island(index, journal.job(), journal.hardware(), settings, served)
    island.tell(Candidate(id=1, origin="seed", source=SOURCE.format(256)), profiled(1.5))
    for number, threads, verdict in [(2, 128, runs.accepted(tuned)), (3, 512, Verdict.rejected("check", "hang", ""))]:
        island.tell(Candidate(id=number, island=0, parent=1, origin="knobs", source=SOURCE.format(threads)), verdict)
    return [island.ask(number, progress).task for number in (4, 5, 6)]


def test_prompts_carry_the_measurement_and_exploiting_aims_at_the_diagnoses_in_turn(tmp_path):
    journal = runs.begin(tmp_path)
    first, second, third = prompts(journal, 1.0)
    assert "75% of the bound's speed" in first and "1. A. Seen. Mend." in first
    assert "- threads = 128: 1.200" in first and "- threads = 512: hang" in first
    assert "this diagnosis: A." in first and "this diagnosis: B." in second and "Your angle" in third
    assert not any("this diagnosis" in task for task in prompts(journal, 0.0))
    assert not any("bound" in task or "threads = " in task for task in prompts(journal, 1.0, diagnoses=False))


def test_a_setting_without_the_full_check_has_the_diagnoses_of_its_twin(tmp_path):
    first, *_ = prompts(runs.begin(tmp_path), 1.0, tuned=1.501)
    assert "The file to change: candidate 2" in first
    assert "taken at another setting" in first and "this diagnosis: A." in first


def test_islands_share_out_a_parents_diagnoses_within_a_round(tmp_path):
    journal = runs.begin(tmp_path)
    tasks = [task for index in (0, 1) for task in prompts(journal, 1.0, index, batch=6)]
    assert [sum(f"this diagnosis: {flaw}." in task for task in tasks) for flaw in "AB"] == [1, 1]


@pytest.mark.parametrize(
    ("speedup", "search", "stops"), [(1.8, {}, False), (1.92, {}, True), (1.92, {"candidates": 50}, False)]
)
def test_a_search_stops_near_the_bound_unless_its_length_was_given(tmp_path, speedup, search, stops):
    ledger = Ledger(runs.begin(tmp_path), Config(search=search))
    ledger.add(Candidate(id=1, origin="seed", source="a"), profiled(speedup), "a")
    assert ledger.near_bound == stops


def test_a_prompt_quotes_the_lines_that_it_names_and_shows_shared_code_once(tmp_path):
    journal = runs.begin(tmp_path)
    shared = "".join(f"int shared_{number};\n" for number in range(40))
    island = Island(0, journal.job(), journal.hardware(), SearchSettings(tuning_trials=0), SERVED)
    for number, own in enumerate(["int first;", "int second;"], 1):
        verdict = runs.accepted(1 + number / 10).model_copy(update={"message": "Slow at line 41, and at line 999."})
        island.tell(Candidate(id=number, origin="seed", source=f"{shared}{own}\nCUCO_KERNEL(Kernel)\n"), verdict)
    others, _, parent = island.ask(3, 0.9).task.partition("# The file to change")
    own, other = ("int first;", "int second;") if "int first;" in parent else ("int second;", "int first;")
    assert shared in parent and f"- 41: `{own}`" in parent and "- 999" not in parent
    assert other in others and "int shared_20;" not in others and "36 lines as in the file to change" in others
