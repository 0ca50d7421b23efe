"""What the rules write. test_on_simulator.py has the judge's word on it."""

import contextlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cuco_ray import workloads
from cuco_ray.frontends.cuda.analysis import analyze
from cuco_ray.model import legality
from cuco_ray.model.source import read_directive, read_knobs
from cuco_ray.search import blocks
from cuco_ray.search.fast_path.members import Unlowerable
from cuco_ray.search.fast_path.rules import lower_by_rules
from tests.search.fast_path.trials import EXAMPLES, HERE

BASE = workloads.load(EXAMPLES / "scale_allgather")
CALL = "ncclAllGather(mine, y, n, ncclFloat, ctx.comm, ctx.stream);"


def lowered(old=CALL, new=CALL, **headers):
    assert old in BASE.baseline
    changes = {"baseline": BASE.baseline.replace(old, new), "headers": {f"{k}.cuh": v for k, v in headers.items()}}
    return lower_by_rules(BASE.model_copy(update=changes), "lsa")


@pytest.mark.parametrize("backend", ["lsa", "gin", "hybrid"])
@pytest.mark.parametrize("name", workloads.builtin_names())
def test_built_in_baselines_lose_every_host_call(name, backend):
    source = lower_by_rules(workloads.load(name), backend)
    assert analyze(source).calls == ()
    assert read_directive(source).backend == backend
    assert legality.contradiction(source, read_directive(source)) is None
    assert read_knobs(source)


def test_one_block_holds_all_but_the_contract():
    source = lowered()
    outside = blocks.unmarked(blocks.with_blocks(source, [""]))
    assert outside.split() == ["#include", "<cuco_ray/kernel.cuh>", "CUCO_KERNEL(Kernel)"]


def test_the_users_blocks_are_kept():
    source = lowered(CALL, f"{blocks.START}\n    {CALL}\n    {blocks.END}")
    ours, theirs = blocks.read_blocks(source)
    assert "CUCO_DIRECTIVE" in ours.text
    assert theirs.text.strip() == "collectives.all_gather(mine, y, n, ncclFloat, ctx.stream);"


def test_a_define_stays_ahead_of_the_includes():
    source = lowered("#include <cuco_ray/kernel.cuh>", "#define NDEBUG\n#include <cuco_ray/kernel.cuh>")
    assert source.index("NDEBUG") < source.index("kernel.cuh") < source.index("collectives.cuh")


def test_a_name_that_is_taken_is_avoided():
    source = lowered(CALL, f"int collectives = 0, comm_threads = 0; {CALL}")
    assert "device_collectives.all_gather(" in source
    assert ".threads = device_comm_threads," in source


def test_only_headers_that_communicate_are_written_in():
    includes = '#include "./talk.cuh"\n#include "quiet.cuh"\n// #include "talk.cuh"\n#include "talk.cuh"\n__global__'
    talk = "#pragma once\ninline void talk(ncclComm_t c) { ncclSend(0, 0, ncclInt, 0, c, 0); }\n"
    source = lowered("__global__", includes, talk=talk, quiet="int quiet();\n")
    assert source.count("collectives.send(") == 1
    assert '#include "quiet.cuh"' in source
    assert "#pragma once" not in source


def test_a_target_that_plainly_depends_on_the_rank_is_staged():
    assert ".direct" not in lowered(CALL, CALL.replace("mine", "y + ctx.rank * n"))
    assert ".direct = false" in lowered(CALL, CALL.replace(" y,", " ctx.rank ? y : other,"))


def with_code(statements, helpers="", members=""):
    source = BASE.baseline.replace(CALL, statements).replace(
        "struct Kernel {", f"{helpers}\nstruct Kernel {{\n{members}"
    )
    return lower_by_rules(BASE.model_copy(update={"baseline": source}), "lsa")


INTO_T = CALL.replace(" y,", " t,")
INTO = f"void into(cuco_ray::Context& ctx, float* mine, float* t, int n) {{ {INTO_T} }}"


@pytest.mark.parametrize(
    "code",
    [
        (f"int me = ctx.WHO; float* t = y + me * n; {INTO_T}",),
        (f"float* t = y; t += ctx.WHO; {INTO_T}",),
        (f"float* t = y; if (ctx.WHO == 1) t = y + n; {INTO_T}",),
        (f"float* t = y; for (int i = 0; i < ctx.WHO; ++i) ++t; {INTO_T}",),
        (f"float* all[2]; all[0] = y + ctx.WHO; float* t = all[0]; {INTO_T}",),
        (f"auto go = [&](float* t) {{ {INTO_T} }}; go(y + ctx.WHO);",),
        ("into(ctx, mine, y + ctx.WHO, n);", INTO),
        (f"float* t = y + me(ctx); {INTO_T}", "int me(cuco_ray::Context& c) { return c.WHO; }"),
        (f"float* t = y; skip(t, ctx); {INTO_T}", "void skip(float*& p, cuco_ray::Context& c) { p += c.WHO; }"),
        (f"int me = ctx.WHO; float* t = y + SKEW; {INTO_T}", "#define SKEW (me * n)"),
        ("float* t = y + ctx.WHO; GO();", f"#define GO() {INTO_T}"),
        (f"float* t = y + at.me; {INTO_T}", "struct At { int me; At(cuco_ray::Context& c) : me(c.WHO) {} };"),
        (INTO_T, "", "float* t; void prepare(cuco_ray::Context& ctx) { this->t = base + ctx.WHO; }"),
    ],
)
def test_the_rank_is_followed_to_the_target(code):
    assert ".direct = false" in with_code(*(part.replace("WHO", "rank") for part in code))
    assert ".direct" not in with_code(*(part.replace("WHO", "ranks") for part in code))


def test_the_rank_may_come_from_nccl_but_not_from_another_functions_variable():
    assert ".direct = false" in with_code(f"int me; ncclCommUserRank(ctx.comm, &me); float* t = y + me; {INTO_T}")
    assert ".direct" not in with_code("float* t = mine; into(ctx, t, y, n);", INTO)


@pytest.mark.parametrize(
    ("helpers", "members", "mutable"),
    [
        ("", f"void go() const {{ {CALL} }}", True),
        (INTO, "void go() const noexcept { into(ctx, mine, y, n); }", True),
        (f"#define GO {CALL}", "void go() const { GO; }", True),
        ("", f"const int* go(const int n) {{ {CALL} }} int size() const {{ return 1; }}", False),
    ],
)
def test_a_const_member_function_may_communicate(helpers, members, mutable):
    assert ("mutable cuco_ray::Collectives" in with_code("go();", helpers, members)) == mutable


@pytest.mark.parametrize(
    ("helpers", "members", "old", "new"),
    [
        ("", "", "c->scratch(64)", "collectives.scratch(*c, 64)"),
        ("", "", "this->all[0]->scratch(64)", "collectives.scratch(*this->all[0], 64)"),
        (INTO, "", "into(c->scratch(64), a, b, n)", "into(collectives, collectives.scratch(*c, 64), a, b, n)"),
        ("", "", "(*c).scratch(64)", "collectives.scratch((*c), 64)"),
        ("struct Pool { void* scratch(int n) { return 0; } };", "", "pool.scratch(64)", "pool.scratch(64)"),
        ("", "void* scratch(int n) { return 0; }", "this->scratch(64)", "this->scratch(64)"),
    ],
)
def test_scratch_is_taken_over_only_from_the_context_however_that_is_held(helpers, members, old, new):
    assert f"t = {new};" in with_code(f"t = {old}; {CALL}", helpers, members)


TALKS = f"void go(int n) {{ {CALL} }}"
QUIET = "void go(int n) {}"


@pytest.mark.parametrize(
    ("helpers", "ours", "theirs"),
    [
        (TALKS, "go(1)", "std::go(2)"),
        (f"{TALKS} namespace b {{ {QUIET} void f() {{ go(2); }} }}", "::go(1)", "b::go(2)"),
        (f"namespace a {{ {TALKS} }} namespace b {{ {QUIET} }} int z = b::go(2);", "a::go(1)", "b::go(2)"),
        (f"namespace a::b {{ {TALKS} }} namespace b {{ {QUIET} }} namespace c = a::b;", "c::go(1)", "b::go(2)"),
        (f"namespace a {{ inline namespace v1 {{ {TALKS} }} }} {QUIET}", "a::go(1)", "go(2)"),
        (f"namespace a {{ namespace b {{ {TALKS} }} }} using namespace a;", "b::go(1)", "thrust::go(2)"),
        (f"namespace {{ {TALKS} }} using std::go;", "go(1)", "go(2, 3)"),
        (f"namespace a {{ {TALKS} }} using a::go; void go() {{}}", "go(1)", "go()"),
        (f"struct A {{ static {TALKS} }}; struct B {{ static {QUIET} }};", "A::go(1)", "B::go(2)"),
        (f"struct A {{ static {TALKS} }}; using C = A; {QUIET}", "C::go(1)", "::go(2)"),
        (f"namespace a {{ void go(int n, int m = 0); }} void a::go(int n, int m) {{ {CALL} }}", "a::go(1)", "b::go(2)"),
    ],
)
def test_a_helpers_namesakes_are_left_alone(helpers, ours, theirs):
    source = with_code(f"{ours}; {theirs};", helpers)
    assert f"{ours.replace('(', '(collectives, ')}; {theirs};" in source
    assert source.count(QUIET) == helpers.count(QUIET)
    assert "go(collectives, 2" not in source


def test_streams_are_chained_only_if_calls_use_several():
    side = "cudaStream_t side = ctx.side_stream();"
    assert "chain_streams" not in lowered(CALL, side + CALL)
    assert "chain_streams" in lowered(CALL, side + CALL + CALL.replace("ctx.stream", "side"))


@pytest.mark.parametrize(
    ("new", "message"),
    [
        ("auto call = ncclAllGather;", "ncclAllGather on line 15 .* not called directly"),
        ("ncclAllGather(ARGUMENTS);", "ncclAllGather on line 15 .* arguments"),
        (f"ncclCommSplit(ctx.comm, 0, 0, &half, nullptr);\n{CALL}", "ncclCommSplit on line 15 .* only ctx.comm"),
        ("ncclPutSignal(y, n, ncclFloat, 1, w, 0, 0, 0, 0, ctx.comm, ctx.stream);", "ncclPutSignal .* one-sided"),
        (f"struct Eager {{ Eager() {{ {CALL} }} }};", "ncclAllGather on line 15 .* constructor"),
        (f"#define N(f) nccl##f\nN(Send)(y, n, ncclFloat, 1, c, s); {CALL}", "ncclSend on line 16 .* with ##"),
        ("", "no host NCCL call"),
        (f"{blocks.END}\n{CALL}", "line 15: EVOLVE-BLOCK-END"),
    ],
)
def test_what_is_beyond_the_rules_is_named(new, message):
    with pytest.raises(Unlowerable, match=message):
        lowered(CALL, new)


TANGLED = workloads.load(HERE / "tangled")


@settings(max_examples=150, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.floats(0, 1), st.integers(0, 30), st.sampled_from(["", *"(){}[];,:#\n"])), max_size=3))
def test_broken_source_is_rewritten_or_refused_with_a_reason(damage):
    source = TANGLED.baseline
    for where, length, text in damage:
        at = int(where * len(source))
        source = source[:at] + text + source[at + length :]
    with contextlib.suppress(Unlowerable):
        assert blocks.read_blocks(lower_by_rules(TANGLED.model_copy(update={"baseline": source}), "gin"))
