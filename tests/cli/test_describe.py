from cuco_ray.cli import describe, progress
from cuco_ray.model.result import Best, Progress, Result, Usage
from cuco_ray.model.verdict import ShapeTime, Verdict


def result(best, timing="measured"):
    counts = {"ranks": 2, "candidates": 9, "accepted": 7}
    names = {"workload": "w", "backend": "cuda", "topology": "2 GPUs", "out": "runs/a b"}
    names["arguments"] = ("my w", "--config", "c d.yaml")
    return Result(best=best, timing=timing, shapes=("default",), ended="time", **counts, **names)


def test_several_shapes_name_the_worst():
    shapes = tuple(
        ShapeTime(shape=name, speedup=gain, ci=(gain - 0.1, gain + 0.1), baseline_us=gain, candidate_us=1, samples=9)
        for name, gain in (("big", 2.0), ("small", 0.5))
    )
    text = describe.verdict(Verdict(status="ok", stage="time", speedup=1, ci=(0.9, 1.1), shapes=shapes), "k.cu")
    assert "geometric mean" in text
    assert [line.split()[0] for line in text.splitlines() if "(worst)" in line] == ["small:"]


def test_a_kernel_that_was_not_timed_gets_no_figure():
    assert "not timed" in describe.verdict(Verdict(status="ok", stage="check"), "k.cu")


def test_a_lost_search_claims_no_gain():
    text = describe.result(result(Best(id=0, speedup=1, ci=(1, 1), directive=None, origin="baseline", source="")))
    assert "nothing beat the baseline" in text and "the time budget ran out" in text
    assert "×" not in text and "export" not in text


def test_the_last_line_says_what_to_do_next():
    best = Best(id=4, speedup=1.2, ci=(1.1, 1.3), directive=None, origin="seed", source="")
    assert describe.result(result(best)).endswith("cuco-ray export 'runs/a b'")
    hint = describe.result(result(best, "modelled")).splitlines()[-1]
    assert "cuco-ray run 'my w' --config 'c d.yaml' --backend cuda" in hint


def test_only_a_verified_winner_is_called_so():
    best = Best(id=4, speedup=1.2, ci=(1.1, 1.3), directive=None, origin="llm", source="")
    assert "verified" not in describe.result(result(best, "self-reported"))
    assert "best.cu, verified" in describe.result(result(best.model_copy(update={"verified": True})))


def test_progress_shows_every_fact():
    now = Progress(
        workload="w",
        phase="explore",
        backend="cuda",
        timing="measured",
        candidates=12,
        budget=1000,
        accepted=9,
        failed={"build": 3},
        best_id=7,
        best_speedup=1.25,
        best_ci=(1.2, 1.3),
        groups=2,
        gpu_busy=0.93,
        usage=Usage(replies=1, prompt_tokens=9000, reply_tokens=500),
        elapsed=75,
        seconds_left=4000,
    )
    assert dict(progress.rows(now)) == {
        "phase": "explore, 12 of 1,000 candidates",
        "best": "1.250× (1.200 to 1.300), measured, provisional, candidate 7",
        "verdicts": "9 accepted, 3 failed at build",
        "GPU use": "93% busy, 2 groups",
        "tokens": "9,000 in, 500 out, 1 reply",
        "time": "1 min 15 s, about 1 h 6 min left",
    }


def test_starting_points_may_pass_the_budget():
    now = Progress(workload="w", phase="done", candidates=3, budget=2)
    assert dict(progress.rows(now))["phase"] == "done, 3 candidates, past the budget of 2"
