import json
import os
import re
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cuco_ray.frontends.cuda.analysis import analyze
from tests.search.fast_path.trials import EXAMPLES, HERE

RING = r"""#include <nccl.h>
#define CHECK(call) do { if ((call) != ncclSuccess) abort(); } while (0)
#define PASS_ON(from, to) \
  do { \
    CHECK(ncclSend(from, n, ncclHalf, next, comm, stream)); /* to the right */ \
    CHECK(ncclRecv(to, n, ncclHalf, previous, comm, stream)); \
  } while (0)

__global__ void fill(half* out) { out[threadIdx.x] = 0; }
__global__ void attend(const half* kv, float* sums) { sums[0] += kv[threadIdx.x]; }
__global__ void bystander(float* other) { other[0] = 1; }

static void total(float* values, ncclComm_t comm) {
  CHECK(ncclAllReduce(values,
                      values, count<float, 2>(1, 2),
                      ncclFloat, ncclSum, comm, 0));
}

int main() {
  // ncclBroadcast(a, a, n, ncclFloat, 0, comm, stream);
  puts("ncclAllGather(a, b, n, ncclFloat, comm, stream) — ünïcode");
  half* now = buffer;
  fill<<<1, 32, 0, stream>>>(now);
  bystander<<<1, 1>>>(other);
  for (int hop = 1; hop < ranks; ++hop) {
    attend<<<1, 32, 0, stream>>>(now, sums);
    ncclGroupStart();
    PASS_ON(now, spare);
    ncclGroupEnd();
    std::swap(now, spare);
  }
  if (ranks > 1) total(sums + 4, comm);
  cudaMemcpy(host, sums, 4, cudaMemcpyDeviceToHost);
#if 0
  ncclReduce(a, b, n, ncclFloat, ncclSum, 0, comm, stream);
#endif
  ncclCommDestroy(comm);
}
"""


def found(source):
    return [(call.op, call.line) for call in analyze(source).calls]


def names(places):
    return [place.name for place in places]


def test_finds_calls_in_macros_and_helpers_and_none_in_comments_strings_or_dead_code():
    assert found(RING) == [("ncclSend", 5), ("ncclRecv", 6), ("ncclAllReduce", 14)]
    assert analyze(RING).warnings == ()


@pytest.mark.parametrize("saved", [lambda text: "\ufeff" + text, lambda text: text.replace("\n", "\r\n")])
def test_bom_and_crlf_change_nothing(saved):
    assert found(saved(RING)) == found(RING)


def test_a_call_over_several_lines_in_a_helper_is_traced_through_its_caller():
    call = analyze(RING).calls[2]
    assert (call.send, call.count, call.reduction, call.stream) == ("values", "count<float, 2>(1, 2)", "ncclSum", "0")
    assert (call.function, call.reads, call.conditions) == ("total", ("sums",), ("ranks > 1",))
    assert [(place.name, place.line) for place in call.called_from] == [("main", 32)]
    assert (names(call.producers), names(call.consumers)) == (["attend"], ["cudaMemcpy"])


def test_a_call_in_a_macro_has_the_group_and_loop_of_its_use():
    send, recv, _ = analyze(RING).calls
    assert (send.macro, send.peer, send.group_line, send.reads) == ("PASS_ON", "next", 27, ("buffer", "spare"))
    assert send.loops == ("for (int hop = 1; hop < ranks; ++hop)",)
    assert names(send.producers) == ["ncclRecv", "fill"]
    assert names(recv.consumers) == ["ncclSend", "attend"]  # on the next turn of the loop, after the swap


def test_a_pointer_that_is_moved_keeps_its_buffer():
    source = """__global__ void fill(float* out) { out[0] = 1; }
    void step(float* g, int n) { fill<<<1, 1>>>(g); g += n; ncclAllReduce(g, g, n, ncclFloat, ncclSum, comm, 0); }"""
    assert re.search(r"receives +g\n", str(analyze(source).calls[0]))


def test_pointers_lead_back_to_tensors():
    (call,) = analyze((EXAMPLES / "scale_allgather" / "baseline.cu").read_text()).calls
    assert (call.line, call.reads, call.writes, names(call.producers)) == (15, ("y",), ("y",), ["scale"])
    assert json.loads(call.model_dump_json())["op"] == "ncclAllGather"
    assert "produced by scale (line 14)" in str(call)


@pytest.mark.parametrize(
    ("launch", "unordered"),
    [
        ("void* args[] = {&in, (void*)&out}; cudaLaunchKernel((void*)make, 1, 1, args, 0, s);", False),
        ("void* args[] = {&in, &out}; cudaLaunchCooperativeKernel(reinterpret_cast<void*>(&make), 1, 1, args);", False),
        ("std::vector<void*> args = {&in, &out}; cudaLaunchKernelExC(&config, (void*)make<4>, args.data());", False),
        ("cudaLaunchKernelEx(&config, make<4>, in, out);", False),
        ("void* args[2]; args[1] = &out; args[0] = &in; cudaLaunchKernel(make, 1, 1, args, 0, s);", True),
    ],
)
def test_a_kernel_launched_through_the_runtime_is_a_producer(launch, unordered):
    source = f"""__global__ void make(const float* a, float* b) {{ b[0] = a[0]; }}
    void f() {{ float* out = y + 1; {launch} ncclSend(y, 1, t, 0, c, s); ncclSend(in, 1, t, 0, c, s); }}"""
    result, operand = analyze(source).calls
    assert (names(result.producers), names(operand.producers)) == (["make"], ["make"] * unordered)


def test_another_objects_method_is_not_taken_for_the_callers_own():
    source = """struct Kernel {
      void step() { count(); ncclGroupStart(); layout.count(1); ncclGroupEnd(); }
      void count() { ncclAllGather(a, b, 1, t, c, s); }
    };"""
    (call,) = analyze(source).calls
    assert (call.group_line, names(call.called_from)) == (None, ["step"])


@pytest.mark.parametrize(
    ("body", "conditions"),
    [
        ("if (r != 0) return; @", ["!(r != 0)"]),
        ("@ if (r) return;", []),
        ("if (a || b) { log(); if (c) return; } if (d) @", ["!((a || b) && c)", "d"]),
        ("if (a) log(); else return; @", ["!(!(a))"]),
        ("for (;;) { if (p == r) continue; if (done) break; @ }", ["!(p == r)", "!(done)"]),
        ("for (;;) { if (done) break; } auto g = [] { if (a) return; }; @", []),
        ("switch (r) { case 0: break; case 1: @ break; }", ["r == 1"]),
        ("switch (r % 4) { case 0: { return; } case 1: log(); case 2: @ }", ["(r % 4) == 1 || (r % 4) == 2"]),
        ("switch (r) { default: if (a) break; @ break; case 1: case 2: break; }", ["r != 1 && r != 2", "!(a)"]),
        ("switch (r) { case 0: return; case 1: break; } @", ["!(r == 0)"]),
    ],
)
def test_cases_and_early_exits_are_conditions(body, conditions):
    (call,) = analyze(f"void f() {{ {body.replace('@', CALL)} }}").calls
    assert list(call.conditions) == conditions


def test_lookalikes_are_not_calls():
    source = """
    ncclResult_t ncclSend(const void* data, size_t count, ncclDataType_t type, int peer, ncclComm_t c, cudaStream_t s);
    void f() { mock.ncclRecv(a, 1, t, 0, c, s); my_ncclSend(a); ncclReduceSum(a); ncclCommCount(c, &n); }
    """
    assert analyze(source).model_dump() == {"calls": (), "warnings": ()}


def test_aliases_and_qualified_names_are_calls():
    source = "#define GATHER ncclAllGather\nvoid f() {\n GATHER(a, b, 1, t, c, s);\n ::ncclBcast(a, 1, t, 0, c, s); }"
    assert found(source) == [("ncclAllGather", 3), ("ncclBcast", 4)]


def test_what_cannot_be_followed_gives_a_warning():
    analysis = analyze("void f() {\n auto call = ncclSend;\n ncclRecv(a, b);\n}")
    assert analysis.warnings == (
        "line 3: ncclRecv takes 6 arguments",
        "line 2: ncclSend is used as a value; calls through it are not listed",
    )


def test_a_name_that_a_macro_pastes_together_gives_a_warning():
    source = """#define CALL(fn, ...) do { if (nccl##fn(__VA_ARGS__)) abort(); } while (0)
    #define CAT(a, b) a ## b
    #define ALL(what) CAT(ncclAll, what)
    void f() {
      CALL(Send, a, 1, CAT(ncclFloat, 16), 0, c, s);
      CALL(CommCount, c, &n);
      ALL(Gather)(a, b, 1, t, c, s);
    }"""
    assert analyze(source).warnings == (
        "line 5: CALL builds ncclSend with ##; that call is not listed",
        "line 7: ALL builds ncclAllGather with ##; that call is not listed",
    )


def test_a_call_amid_broken_code_is_still_found():
    analysis = analyze("struct K { void f( {\n int = ;\n ncclSend(a, 1, t, 0, c, s);\n for (;; {")
    assert [(call.op, call.line) for call in analysis.calls] == [("ncclSend", 3)]
    assert "does not parse" in analysis.warnings[0]


CALL = "ncclSend(a, 1, t, 0, c, s);"


@pytest.mark.parametrize(
    ("source", "calls"),
    [
        ("void f() {" + "(" * 5000 + CALL[:-1] + ")" * 5000 + ";}", 1),
        ("void f() {" + "if (x) {" * 2000 + CALL + "}" * 2001, 1),
        ("void f() { g(); " + CALL + "} void g() { f(); }", 1),
        ("void f0() {" + CALL + "}" + "".join(f"void f{i + 1}() {{{f'f{i}();' * 9}}}" for i in range(30)), 1),
        ("void f() {" + CALL * 2000 + "}", 2000),
    ],
    ids=["deep brackets", "deep blocks", "recursion", "exponential helpers", "many calls"],
)
def test_extreme_shapes_end(source, calls):
    assert len(analyze(source).calls) == calls


SAMPLES = [RING, (HERE / "every_call" / "baseline.cu").read_text()]
SHRAPNEL = [*"(){}<>;,\"'#\\\n\0é", "/*", "//", "<<<", 'R"(', "#if 0\n", "#define X ", "ncclSend(", "\ud800"]


@settings(max_examples=150, deadline=None, derandomize=True)
@given(st.sampled_from(SAMPLES), st.lists(st.tuples(st.floats(0, 1), st.integers(0, 60), st.sampled_from(SHRAPNEL))))
def test_broken_source_gives_only_calls_that_are_there(source, damage):
    for where, length, text in damage:
        at = int(where * len(source))
        source = source[:at] + text + source[at + length :]
    for call in analyze(source).calls:
        assert call.op in source.split("\n")[call.line - 1] or "#define" in source


@pytest.mark.skipif("NCCL_SOURCE" not in os.environ, reason="needs NCCL's source tree, named by NCCL_SOURCE")
def test_finds_exactly_the_calls_in_nccls_examples():
    """Those programs never mention a call with its bracket in a comment or a string, so a plain search is the truth."""
    plain = re.compile(r"\b(nccl(?:All(?:Gather|Reduce|toAll)|Reduce(?:Scatter)?|Broadcast|Send|Recv))\(")
    total = 0
    for path in (Path(os.environ["NCCL_SOURCE"]) / "docs" / "examples").rglob("*.c[cu]"):
        lines = enumerate(path.read_text().split("\n"), 1)
        expected = [(match[1], number) for number, line in lines for match in plain.finditer(line)]
        assert found(path.read_text()) == expected, path
        total += len(expected)
    assert total


@pytest.mark.parametrize(("second", "conditions"), [("", ()), ("if (tick)", ("restart || tick",))])
def test_a_helper_runs_if_any_of_its_callers_does(second, conditions):
    source = (Path(__file__).with_name("sources") / "two_callers.cu").read_text()
    (call,) = analyze(source.replace("++it) share", f"++it) {second} share")).calls
    assert call.conditions == conditions and len(call.called_from) == 2
