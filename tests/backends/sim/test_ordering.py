"""Correct kernels pass under any schedule, and fail once any one barrier, fence or wait that they need is gone."""

import random
from pathlib import Path

import pytest

ORDERED = sorted(Path(__file__).with_name("kernels").glob("ordered/*.cu"))
REMOVALS = [
    pytest.param(path, number, id=f"{path.stem}:{number}")
    for path in ORDERED
    for number, line in enumerate(path.read_text().splitlines(), 1)
    if line.endswith("// needed")
]


def drawn(seed):
    draw = random.Random(seed)
    settings = {"seed": draw.randrange(1000), "sms": draw.randint(2, 5), "long_run_seconds": 0, "probe_seconds": 0}
    return {"ranks": draw.choice([2, 3, 4, 8]), "n": draw.randint(700, 1500), "sim": settings}


@pytest.mark.parametrize("path", ORDERED, ids=lambda path: path.stem)
def test_a_correct_kernel_is_never_rejected(simulator, path):
    for trial, depth in enumerate(["full", "quick", "quick", "quick"]):
        verdict = simulator.judge(path.read_text(), depth, **drawn(f"{path.name} {trial}"))
        assert verdict.ok, verdict.message


@pytest.mark.parametrize(("path", "number"), REMOVALS)
def test_it_is_rejected_without_a_line_that_it_needs(simulator, path, number):
    lines = path.read_text().splitlines()
    lines[number - 1] = ";"
    for trial in range(2):
        verdict = simulator.judge("\n".join(lines), **drawn(f"{path.name} {number} {trial}"))
        assert verdict.status == "rejected", verdict.message
        assert verdict.cause in ("race", "hang", "contract"), verdict.message


@pytest.mark.parametrize(
    ("name", "old", "new", "advice"),
    [
        ("volatile_flags", "__threadfence_system();  // needed\n    s.on", "__threadfence(); s.on", "system scope"),
        ("volatile_flags", "__threadfence_system();  // needed\n  }", "}", "no acquire"),
        ("volatile_flags", "__threadfence_system();  // needed\n  }", "__threadfence(); }", "no acquire"),
        ("last_block", "memory_order_release", "memory_order_relaxed", "no release"),
        ("gin_puts", "gin.waitSignal(ncclCoopCta(), 0, 2 *", "gin.waitSignal(ncclCoopCta(), 0, 1 *", "GIN queue"),
        ("shared_tiles", "__syncwarp();", "", "__syncwarp() is missing"),
    ],
)
def test_a_race_says_what_is_too_weak(simulator, name, old, new, advice):
    source = simulator.read(f"ordered/{name}.cu")
    verdict = simulator.judge(source.replace(old, new))
    assert verdict.cause == "race"
    assert advice in verdict.message


def test_a_race_quotes_both_lines_and_is_the_same_every_time(simulator):
    source = simulator.read("ordered/shared_tiles.cu").replace("__syncthreads();", "", 1)
    first, second = (simulator.judge(source).message for _ in range(2))
    assert first == second
    assert "__shared__ tile" in first
    assert "line 9: tile[63 - t] = " in first
    assert "line 11: lanes[t ^ 1] = tile[t ^ 1];" in first


def test_a_weak_signal_covers_only_its_own_put(simulator):
    source = simulator.read("ordered/gin_puts.cu").replace(", ncclGin_WeakSignalInc{0}", "")
    source = source.replace(
        "    gin.flush", "if (threadIdx.x < s.ranks) gin.signal(world, threadIdx.x, KIND{0}); gin.flush"
    )
    assert simulator.judge(source.replace("KIND", "ncclGin_StrongSignalInc")).ok
    assert simulator.judge(source.replace("KIND", "ncclGin_WeakSignalInc")).cause == "race"


@pytest.mark.parametrize(
    ("add", "poll", "advice"),
    [
        ("atomicAdd_system", "*(volatile int*)flag", None),
        ("atomicAdd_block", "*(volatile int*)flag", "block scope"),
        ("atomicAdd_system", "cuda::atomic_ref<int, cuda::thread_scope_block>(*flag).load()", "block scope"),
        ("atomicAdd_system", "__ldcv(flag)", "Poll a flag with cuda::atomic_ref"),
    ],
)
def test_a_flag_between_ranks_needs_accesses_that_reach_them(simulator, add, poll, advice):
    meet = f"""
        if (threadIdx.x) return;
        int* flag = s.flags.as<int>() + blockIdx.x;
        {add}(s.on<int>(1 - s.rank, s.flags) + blockIdx.x, 1);
        while ({poll} <= s.number) {{}}
    """
    verdict = simulator.judge(simulator.blank(device=meet))
    assert (verdict.cause == "race" and advice in verdict.message) if advice else verdict.ok, verdict.message


def test_writes_of_one_value_do_not_hide_a_write_of_another(simulator):
    write = "if (threadIdx.x == 0) *s.on<int>(0, s.flags) = VALUE;"
    assert simulator.judge(simulator.blank(device=write.replace("VALUE", "7"))).ok
    verdict = simulator.judge(simulator.blank(device=write.replace("VALUE", "7 + s.rank")))
    assert verdict.message.count("writes it at line 7") == 2


@pytest.mark.parametrize(("order", "cause"), [("acq_rel", ""), ("cuda::memory_order_relaxed", "race")])
def test_a_sum_by_integer_atomics_needs_a_release_like_any_data(simulator, order, cause):
    add = f"""
        s.barrier();
        if (threadIdx.x == 0) atomicAdd_system(s.on<int>(1 - s.rank, s.flags) + blockIdx.x, 1);
        s.barrier({order});
        if (threadIdx.x == 0) assert(s.flags.as<int>()[blockIdx.x] == s.number + 1);
    """
    assert simulator.judge(simulator.blank(device=add)).cause == cause
