"""Profiles on the simulator. benchmarks/diagnoses.py tries the built-in seeds too."""

import itertools
import json
from pathlib import Path

import pytest

import cuco_ray
from cuco_ray.backends.cascade import Cascade
from cuco_ray.cli import main
from cuco_ray.errors import InputError

ROOT = Path(__file__).parents[3]
WORKLOAD = ROOT / "examples/scale_allgather"
GALLERY = ROOT / "tests/gallery"


def everywhere(size, ranks=2):
    return tuple(tuple(size * (i != j) for j in range(ranks)) for i in range(ranks))


@pytest.mark.parametrize(
    ("planted", "named", "copies"),
    [
        ("none", None, 1),
        ("sent_twice", "data sent twice", 2),
        ("read_twice", "data sent twice", 2),
        ("tiny_chunks", "tiny chunks", 1),
        ("one_sender", "few senders", 1),
        ("turns", "ranks take turns", 1),
        ("compute_first", "host collective", 1),
        ("late", "late rank", 1),
        ("more_work", "late rank", 1),
        ("barrier", "needless barrier", 1),
        ("fences", "many fences", 1),
        ("sleeps", "sleep", 1),
        ("one_block", "too few blocks", 1),
        ("one_warp", "too few threads", 1),
        ("one_worker", "uneven blocks", 1),
    ],
)
def test_the_first_diagnosis_names_the_flaw_and_the_bytes_are_exact(flaws, planted, named, copies):
    verdict = flaws.verdict(planted)
    profile, row = verdict.profile, 4 * flaws.workload(planted).shapes["sim"]["n"]
    assert next((one.flaw for one in profile.diagnoses), None) == named
    assert (profile.link_bytes, profile.baseline.link_bytes) == (everywhere(copies * row), everywhere(row))
    assert profile.total_us == pytest.approx(verdict.candidate_us, abs=0.001)
    assert 0 < profile.bound_us < profile.total_us


def test_a_late_rank_is_named_with_its_line(flaws):
    late = flaws.verdict("late").profile.diagnoses[0]
    line = next(n for n, text in enumerate(flaws.source.splitlines(), 1) if "flaw == late" in text)
    assert "Rank 1 is late" in late.finding
    assert "Rank 0 waits" in late.evidence and f"rank 1 sleeps for 6.0 µs at line {line}" in late.evidence


@pytest.mark.parametrize("kernel", ["gin_put.cu", "side_stream_copies.cu", "send_recv.cu"])
def test_puts_copies_and_sends_count_their_bytes_and_not_their_signals(kernel):
    workload = cuco_ray.workloads.load(WORKLOAD)
    workload = workload.model_copy(update={"headers": {p.name: p.read_text() for p in GALLERY.glob("*.cuh")}})
    profile = cuco_ray.profile(workload, GALLERY / "accept" / kernel, backend="sim", ranks=4)
    assert (profile.link_bytes, profile.link_messages) == (everywhere(4 * 1027, 4), everywhere(1, 4))


@pytest.mark.parametrize("kernel", ["counted_flags.cu", "cooperative.cu", "pull.cu"])
def test_sound_protocols_of_other_kinds_get_no_diagnosis(flaws, kernel):
    with Cascade(flaws.job("none")) as cascade:
        assert not cascade.judge((GALLERY / "accept" / kernel).read_text(), "quick").profile.diagnoses


def test_the_baseline_is_split_and_bounded_at_the_shape_that_is_asked_for(capsys):
    assert main(["profile", str(WORKLOAD), "--backend", "sim", "--shape", "n=65536", "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    baseline = found["baseline"]
    assert (found["timing"], found["total_us"], found["worth_searching"]) == ("modelled", None, True)
    assert baseline["link_bytes"] == [[0, 4 * 65536], [4 * 65536, 0]]
    assert baseline["compute_us"] + baseline["comm_us"] == pytest.approx(baseline["total_us"])
    link_us = 4 * 65536 / (370.8e3 * 4 / 132)
    assert baseline["compute_us"] < link_us < baseline["comm_us"]
    assert found["bound"]["link_us"] == pytest.approx(link_us) and link_us < found["bound_us"] < baseline["total_us"]


def test_a_shape_that_is_too_large_is_scaled_up_from_small_ones():
    profile = cuco_ray.profile("allgather_gemm", backend="sim", shape="default", ranks=2)
    flops, size = 2 * 4096 * 8192 * 5120, 2048 * 8192 * 2
    assert profile.shape == "sim" and "stands in for default" in profile.notes[0]
    assert f"roughly {flops / 989.4e6:.1f} µs and communication {size / 370.8e3 + 6.6:.1f} µs" in profile.notes[1]


def test_the_command_draws_a_timeline_and_writes_a_trace(capsys, tmp_path):
    trace, words = tmp_path / "trace.json", ["profile", str(WORKLOAD), "--backend", "sim"]
    assert main([*words, str(GALLERY / "accept/lsa_push.cu"), "-o", str(trace)]) == 0
    text = capsys.readouterr().out
    assert "modelled" in text and "rank 1 transfers" in text and "of the bound's speed" in text

    spans = [event for event in json.loads(trace.read_text())["traceEvents"] if event["ph"] == "X"]
    assert {(span["pid"], span["cat"]) for span in spans} >= {
        *itertools.product((0, 1), ("kernel", "transfer", "wait"))
    }
    verdict = cuco_ray.profile(WORKLOAD, GALLERY / "accept/lsa_push.cu", backend="sim", out=trace)
    assert max(span["ts"] + span["dur"] for span in spans) == pytest.approx(verdict.total_us, abs=0.01)
    for first, then in itertools.pairwise(sorted(spans, key=lambda span: (span["tid"], span["ts"]))):
        assert first["tid"] != then["tid"] or first["ts"] + first["dur"] <= then["ts"] + 1e-6

    assert main([*words, str(GALLERY / "reject/no_exit_barrier.cu")]) == 1
    assert "was not profiled: rejected at check (race)" in capsys.readouterr().out


def test_it_overwrites_nothing_but_a_trace(tmp_path):
    (kernel := tmp_path / "kernel.cu").write_text("// mine")
    with pytest.raises(InputError, match="is not a trace"):
        cuco_ray.profile(WORKLOAD, backend="sim", out=kernel)
    assert kernel.read_text() == "// mine"
