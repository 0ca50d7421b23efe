"""What only the full check finds: faults behind a pause, a wrap, a branch, a size or a GPU's number of SMs."""

import functools
import re
from pathlib import Path

import pytest

from cuco_ray import api
from cuco_ray.backends.cascade import Cascade
from cuco_ray.config import Config
from cuco_ray.model.workload import Range

CASES = Path(__file__).with_name("cases")
# No time for the optional steps: what these tests plant must be found without them.
BRIEF = {"long_run_seconds": 0, "probe_seconds": 0.05}
SIZES = Range(min=1, max=200)


@functools.cache
def judge_of(case):
    return Cascade(api.make_job(CASES / case, Config(), backend="sim"))


def expect(verdict, words):
    """`words` is a pattern for the message, or None for a right kernel."""
    assert verdict.status == ("rejected" if words else "ok"), verdict.message or verdict.checks
    assert re.search(words or "", verdict.message, re.DOTALL), verdict.message


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("timed_branch/accept/wide", None),
        ("timed_branch/reject/wide_unfenced", "writes it at line 12.*stand in for the shape default"),
        ("range_holes/reject/size_class", r"\(n = [23]\d\d\d"),
        ("one_box/accept/three_boxes", None),
        ("one_box/reject/one_box", "paused.*rotate through more buffers"),
        ("epoch_wrap/accept/modular", None),
        ("epoch_wrap/reject/sixteen_bits", "on 2 simulated ranks.*in step 32768.*modulo its width"),
        ("barriers/reject/sixteen_barriers", "132 SMs.*raise lsaBarrierCount"),
    ],
)
def test_a_case_with_default_settings(simulator, name, words):
    expect(judge_of(name.split("/")[0]).judge((CASES / f"{name}.cu").read_text(), "full"), words)


def judge(simulator, source, n=200, seconds=60, **fields):
    job = simulator.job(n=n, sim=BRIEF | {"seconds": seconds}, **fields)
    with Cascade(job.model_copy(update={"workload": job.workload.model_copy(update={"ranks": (2,)})})) as cascade:
        assert cascade.judge(source, "quick").ok
        return cascade.judge(source, "full")


@pytest.mark.parametrize(
    ("kernel", "n", "edits", "words"),
    [
        ("announced", 200, [], None),
        ("announced", 200, ["__threadfence_system();", ""], "needs a fence before that flag"),
        ("announced", 200, ["s.number) < 0", "s.number) != 0"], "paused.*nothing can make progress"),
        ("announced", 200, ["s.number % 2", "0"], "paused.*values are wrong"),
        ("packets", SIZES, [], None),
        # Some sizes always use the first box, which is wrong only right after a pause.
        ("packets", SIZES, ["steps % 2", "s.n > 20 && s.n < 60 ? 0 : steps % 2"], "paused"),
    ],
    ids=["right", "no fence", "counts past", "one box", "right packets", "one box for some sizes"],
)
def test_a_protocol_with_no_plain_access(simulator, kernel, n, edits, words):
    expect(judge(simulator, simulator.edited(simulator.read(f"{kernel}.cu"), *edits), n), words)


EPOCHS = (CASES / "epoch_wrap/accept/modular.cu").read_text()
PLAIN = ["int32_t(seen - want) < 0", "seen < want"]
MASKED = [
    "  __syncthreads();\n  if (threadIdx.x < ranks)",
    "  want &= 0xFFFFF;\n  __syncthreads();\n  if (threadIdx.x < ranks)",
]


@pytest.mark.parametrize(
    ("edits", "words"),
    [
        (["uint32_t;", "uint16_t;", "int32_t(seen", "int16_t(seen"], None),
        ([*MASKED, "int32_t(seen - want)", "int32_t(seen - want << 12)"], None),
        (["uint32_t;", "int16_t;", *PLAIN, "now = epochs[blockIdx.x]", "now = from_host"], "in step 16384"),
        (["tick = 1", "tick = 2048", *PLAIN], "in step 1048576"),
        ([*MASKED, *PLAIN], "in step 524288"),
        (["int32_t(seen - want) < 0", "int16_t(seen) < int16_t(want)"], "in step 16384"),
        ([*PLAIN, "x] = now + 2 * tick", "x] = (now + 2 * tick) % 60000"], "in step 30001"),
    ],
    ids=["right 16 bits", "right 20 bits", "on the host", "large ticks", "20 bits", "narrow comparison", "remainder"],
)
def test_a_counter_that_wraps(simulator, edits, words):
    job = api.make_job(CASES / "epoch_wrap", Config(sim=BRIEF), backend="sim")
    small = {"ranks": (2,), "shapes": dict.fromkeys(["default", "sim"], job.workload.shapes["sim"])}
    with Cascade(job.model_copy(update={"workload": job.workload.model_copy(update=small)})) as cascade:
        verdict = cascade.judge(simulator.edited(EPOCHS, *edits), "full")
    expect(verdict, words)
    assert words or any("up to step 100,000,000" in check for check in verdict.checks), verdict.checks


@pytest.mark.parametrize(
    ("tick", "edits", "words"),
    [("gridDim.x", [], None), ("gridDim.x", PLAIN, "much sooner"), ("n / 4096 + 1", PLAIN, "much sooner")],
    ids=["right", "blocks", "tiles"],
)
def test_a_counter_that_only_a_real_job_wraps_in_time(simulator, tick, edits, words):
    job = api.make_job(CASES / "epoch_wrap", Config(sim=BRIEF), backend="sim")
    source = simulator.edited(EPOCHS, "constexpr Epoch tick = 1", f"const Epoch tick = {tick}", *edits)
    with Cascade(job.model_copy(update={"workload": job.workload.model_copy(update={"ranks": (2,)})})) as cascade:
        expect(cascade.judge(source, "full"), words)


@pytest.mark.parametrize(("n", "words"), [(200, None), (SIZES, "in step 6553[678]")], ids=["one size", "a range"])
def test_a_tag_from_the_last_lap_matches_in_a_slot_that_small_steps_leave_alone(simulator, n, words):
    expect(
        judge(simulator, simulator.edited(simulator.read("packets.cu"), "Tag = uint32_t", "Tag = uint16_t"), n), words
    )


RACE = "if (threadIdx.x == 0) *s.on<int>(0, s.flags) = 100 * s.rank + s.number + 1;"


@pytest.mark.parametrize(
    ("code", "default"),
    [
        ({"device": f"if (s.n % (gridDim.x * blockDim.x * 512) == 0) {RACE}"}, 1 << 20),
        ({"device": f"if (s.n * sizeof(float) >> 18) {RACE}"}, 1 << 24),
        ({"device": f"if (s.n == 70001) {RACE}"}, 70001),
        (
            {
                "device": f"if (s.number > s.n) {RACE}",
                "host": "if (s.n > 99 * ctx.sms && ctx.sms > 99) s.number = ~1u;",
            },
            1 << 20,
        ),
        ({"device": f"if (s.n > 20000 && s.n <= 21000) {RACE}"}, Range(min=1, max=1 << 20)),
    ],
    ids=["divisible", "many bytes", "one size", "chosen by the SMs", "a class of sizes"],
)
def test_a_race_in_a_branch_that_only_a_large_shape_takes(simulator, code, default):
    verdict = judge(simulator, simulator.blank(**code), listed={"default": default})
    expect(verdict, "writes it at line 7.*stand in for the shape default")


def test_the_final_check_finds_a_race_that_needs_a_larger_size_but_no_other_line(simulator):
    source = simulator.blank(device="s.flags.as<int>()[blockIdx.x * 64 + (threadIdx.x >> (s.n >> 16))] = threadIdx.x;")
    verdict = simulator.judge(source, "final", n=200, listed={"default": 1 << 20}, sim=BRIEF)
    expect(verdict, "n=131072.*writes it at line 7.*stand in for the shape default")


def test_the_final_check_finds_an_index_that_leaves_a_threads_array_only_near_the_timed_size(simulator):
    source = simulator.blank(device="float own[4] = {}; own[s.n >> 16] = 1; tile[threadIdx.x] = own[s.rank];")
    verdict = simulator.judge(source, "final", n=200, listed={"default": 1 << 20}, sim={"long_run_seconds": 0})
    expect(verdict, "n=262144.*local variable beyond its end.*stand in for the shape default")


def test_the_final_check_finds_a_race_in_a_last_wave_that_leaves_sms_idle(simulator):
    source = simulator.blank(device=f"if (const int tiles = s.n / 65536; tiles > gridDim.x * 2 && tiles % 4) {RACE}")
    verdict = simulator.judge(source, "final", n=200, listed={"default": 1 << 20}, sim={"long_run_seconds": 0})
    expect(verdict, "writes it at line 7.*stand in for the shape default")


def test_a_kernel_may_count_on_what_holds_for_its_listed_shapes(simulator):
    source = simulator.blank(host="assert(s.n == 200 || s.n > 40000);")
    verdict = judge(simulator, source, listed={"default": 1 << 16})
    expect(verdict, None)
    assert any("simulated steps at shape default on 2 ranks" in check for check in verdict.checks)


@pytest.mark.parametrize(("shape", "status"), [("default", "error"), ("huge", "ok")])
def test_a_branch_that_no_affordable_shape_takes_cannot_be_timed(simulator, shape, status):
    verdict = judge(simulator, simulator.blank(device=f"if (s.n >> 24) {RACE}"), listed={shape: 1 << 24})
    assert verdict.status == status
    assert f"line 7, which the shape {shape} reaches" in verdict.message + "".join(verdict.checks)


def test_a_branch_runs_below_the_miniature_if_that_is_too_much_work(simulator):
    work = "for (int64_t k = 0; !threadIdx.x && k < 1L * s.n * s.n / 16; ++k) tile[0] += s.x.as<float>()[k % s.n];"
    device = f"if (gridDim.x == 1) {work} else if (s.n >> 11) atomicAdd(s.flags.as<int>() + 99, 1);"
    source = simulator.blank(device, host="extra<<<1, 32, 0, ctx.stream>>>(s);")
    verdict = judge(simulator, source, listed={"default": 1 << 18}, seconds=3)
    expect(verdict, None)
    assert re.search(r"too much work for the simulator, so n=\d{4} ran", str(verdict.checks))


def test_an_ordinary_baseline_runs_with_more_sms(simulator):
    with Cascade(api.make_job("moe", Config(), backend="sim", sms=24)) as cascade:
        assert cascade.hardware.sms == 24
