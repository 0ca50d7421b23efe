"""The step must stay the user's step: which code it is, what it is given, and what is asked of its results."""

import pytest

from tests.frontends.cuda.ports import KERNELS, SOURCES, STEP, ported, program, shapes

LOOK = "cudaMemcpy(host, {}, 4, cudaMemcpyDeviceToHost);"


def function(body, parameters="float* x, float* y, float* z, int n", before=KERNELS):
    return f"{before}\nvoid f({parameters}, ncclComm_t c, cudaStream_t s) {{ {body} }}"


@pytest.mark.parametrize(
    "source",
    [
        SOURCES / "warm_up.cu",
        SOURCES / "wrapper.cu",
        program("for (int i = 0; i < 5; ++i) SUM(z, z);\nmy_step(x, y, n, 2, c, s);"),
        program("ncclBcast(x, n, ncclFloat, 0, c, s); while (argc--) my_step(x, y, n, 2, c, s); SUM(z, z);"),
        program("for (int b = 0; b < 100; ++b) { my_step(x + b * n, y, n, 2, c, s); cudaStreamSynchronize(s); }"),
        program("train(x, y, n, c, s);", STEP + "void train(float* a, float* b, int n, ncclComm_t c, cudaStream_t s) {"
                "for (int t = 0; t < 99; ++t) my_step(a, b, n, 2, c, s); }"),
        STEP + "void barrier(float* z, int n, ncclComm_t c, cudaStream_t s) { SUM(z, z); }",
    ],
    ids=["warm-up", "wrapper", "warm-up loop", "amid other calls", "batches", "driver", "beside a helper"],
)  # fmt: skip
def test_the_step_is_found(tmp_path, source):
    port = ported(tmp_path, source)
    assert "The step is my_step()" in port.notes


def test_of_a_step_that_cannot_be_lifted_a_function_is_taken(tmp_path):
    body = "while (n) { SUM(z, z); MPI_Bcast(host, 1, MPI_FLOAT, 0, MPI_COMM_WORLD); my_step(x, y, n, *host, c, s); }"
    notes = ported(tmp_path, program(body)).notes
    assert "The step is my_step()" in notes and "only a part of the step. code.cu:" in notes


def test_the_user_may_name_the_step(tmp_path):
    assert "The step is sum_over()" in ported(tmp_path, SOURCES / "wrapper.cu", "sum_over").notes


def test_a_step_is_lifted_out_of_mains_loop(tmp_path):
    port = ported(tmp_path, SOURCES / "loop_default_stream.cu")
    assert not port.workload.standalone and port.workload.shapes["default"] == {"N": 1 << 20}
    work = port.step[port.step.index("gradient<<<") :]
    assert work.startswith(
        "gradient<<<4, 64, 0, ctx.stream>>>(x, w, local, N); "
        "CHECK(ncclAllReduce(local, summed, N, ncclFloat, ncclSum, comm, ctx.stream)); "
        "descend<<<4, 64, 0, ctx.stream>>>(w, velocity, summed, N, rate / np); }"
    )
    assert "__constant__ float c_momentum = 0.9f;" in port.baseline and not port.unfilled


def test_what_is_timed_is_the_step(tmp_path):
    body = """cudaEvent_t a, b; cudaEventCreate(&a); cudaEventCreate(&b); SCALE(z, x, 5); SUM(x, x);
      cudaEventRecord(a, s); SCALE(x, y, 7); cudaEventRecord(b, s); SUM(y, z); cudaEventRecord(b, s);
      cudaEventElapsedTime(host, a, b);"""
    assert "SCALE(x, y, 7); SUM(y, z); }" in (step := ported(tmp_path, program(body)).step) and "5" not in step


def test_what_the_program_passes_outranks_a_name(tmp_path):
    port = ported(tmp_path, SOURCES / "call_values.cu")
    assert "g_loss_scale = 1024.0f;" in port.step and 'ctx.dim("n"), 128, 0.125f' in port.step
    assert port.unfilled == ["alpha"] and "call_values.cu:17 gives it 1 " in port.baseline


@pytest.mark.parametrize(
    ("body", "value", "unfilled"),
    [
        ("float k = 2; k *= 3; my_step(x, y, n, k, c, s);", "6.0f", False),
        ("struct { float k; } unused; my_step(x, y, n, 1.0f / size, c, s);", "1.0 / ctx.ranks", False),
        ("float k = 2; if (argc > 2) k = atof(argv[2]); my_step(x, y, n, k, c, s);", "2.0f", True),
        ('float k = 2; scanf("%f", &k); my_step(x, y, n, k, c, s);', "2.0f", True),
        ("float k = 2; for (int t = 0; t < 99; ++t) { my_step(x, y, n, k, c, s); k /= 2; }", "2.0f", True),
        ("for (int t = 1; t < 4; ++t) my_step(x, y, n, t, c, s);", "3.0f", True),
        ("my_step(x, y, n, 2, c, s); my_step(x, y, n, 2, c, s);", "2.0f", False),
    ],
)
def test_a_scalar_is_what_reaches_the_step_or_else_a_question(tmp_path, body, value, unfilled):
    port = ported(tmp_path, program(body))
    assert f'ctx.dim("n"), {value}' in port.step and port.unfilled == ["k"] * unfilled


def test_a_size_that_an_option_chooses_is_a_question(tmp_path):
    assert ported(tmp_path, program("my_step(x, y, argc > 1 ? n / 2 : n, 2, c, s);")).unfilled == ["n"]


@pytest.mark.parametrize(("parameter", "shape"), [("N", {"N": 4096}), ("unused", {})])
def test_a_constant_is_a_dimension_unless_a_kernel_has_it_compiled_in(tmp_path, parameter, shape):
    kernel = f"const int N = 4096; __global__ void k(float* x, int {parameter}) {{ if (threadIdx.x < N) x[0] = 1; }}"
    body = "cudaMalloc(&x, 4 * N); while (n) { k<<<1, 1, 0, s>>>(x, N); ncclBcast(x, N, ncclFloat, 0, c, s); }"
    assert ported(tmp_path, program(body, kernel)).workload.shapes["default"] == shape


def test_without_a_caller_only_sizes_and_ranks_are_taken_as_known(tmp_path):
    port = ported(tmp_path, SOURCES / "no_caller.cu")
    assert port.unfilled == ["shard", "g_gain", "group_size"] and "set_gain() sets this global" in port.baseline
    assert list(port.workload.shapes["default"]) == ["rows", "cols"] and "ctx.ranks, ctx.comm" in port.step


def test_two_names_that_may_each_be_the_rank_count_are_a_question(tmp_path):
    port = ported(
        tmp_path,
        function("SUM(x, x); SCALE(x, y, dp_size / tp_size);", "float* x, float* y, int n, int tp_size, int dp_size"),
    )
    assert port.unfilled == ["tp_size", "dp_size"]


def test_a_tensor_parallel_size_is_the_rank_count(tmp_path):
    workload = ported(tmp_path, SOURCES / "layer_class.cu").workload
    assert workload.ranks == (4,) and workload.shapes["default"] == {"hidden": 1024, "tokens": 2048}
    assert workload.shapes["sim"]["hidden"] % 4 == 0
    assert [name for name, spec in workload.tensors.items() if not spec.ordinary] == ["y"]


def test_counts_from_a_loop_over_the_ranks_fix_their_number(tmp_path):
    assert shapes(ported(tmp_path, SOURCES / "uneven_exchange.cu").workload.inputs)["outgoing"] == "3 * unit"
    port = ported(tmp_path, SOURCES / "uneven_exchange.cu", ranks=3)
    assert port.workload.ranks == (3,) and 'starts[2] = 3 * ctx.dim("unit");' in port.step


@pytest.mark.parametrize("swapped", [False, True])
def test_a_halo_is_checked(tmp_path, swapped):
    lines = (SOURCES / "halo.cu").read_text().split("\n")
    lines[9:11] = lines[9:11][:: -1 if swapped else 1]
    port = ported(tmp_path, "\n".join(lines))
    assert list(port.workload.outputs) == ["grid", "change"] and list(port.workload.shapes["default"]) == ["n"]
    assert "ctx.rank, ctx.ranks" in port.step


@pytest.mark.parametrize(
    ("source", "inputs", "outputs", "unfilled"),
    [
        (function("SCALE(x, y, 2); SUM(y, z);"), "x", "z", ""),
        (function("SUM(x, y); SCALE(y, z, 2);"), "x", "y z", ""),
        (function("SCALE(x, y, 2); SCALE(y, z, 2); SUM(z, z);"), "x", "z", "y"),
        (function("SUM(x, tmp); SCALE(tmp, z, 2);", "float* x, float* tmp, float* z, int n"), "x", "z", ""),
        (function("ncclRecv(y + 1, n, ncclFloat, 0, c, s);", "float* y, int n"), "y", "y", ""),
        (function("ncclReduce(x, y, n, ncclFloat, ncclSum, 0, c, s);", "float* x, float* y, int n"), "x y", "y", ""),
        (program("while (n) { SUM(x, y); SCALE(y, z, 2); }" + LOOK.format("z")), "x", "z", ""),
        (program("while (n) { SCALE(x, y, 2); SUM(y, z); }" + LOOK.format("y")), "x", "y z", ""),
    ],
    ids=["summand", "result", "unknown", "named", "partly written", "only the root", "not read later", "read later"],
)  # fmt: skip
def test_an_intermediate_is_scratch_only_if_nobody_wants_it(tmp_path, source, inputs, outputs, unfilled):
    port = ported(tmp_path, source)
    found = port.workload.inputs, port.workload.outputs, port.unfilled
    assert tuple(map(" ".join, found)) == (inputs, outputs, unfilled)


GATHER = "ncclAllGather(y, z, n, ncclFloat, c, s);"
MOVE = """__global__ void k(const float* x, float* y, int n) { __shared__ float t[64];
  for (int i = threadIdx.x; i < n; i += 64) { t[threadIdx.x] = x[i]; __syncthreads(); y[i] = t[63 - threadIdx.x]; } }"""
DOT = """__global__ void k(const float* x, float* y, int n) {
  for (int i = threadIdx.x; i < n; i += 64) {
    float sum = 0; for (int j = 0; j < n; ++j) sum += x[i * n + j]; y[i] = sum; } }"""
SCATTER = "__global__ void k(const float* x, float* y) { y[int(x[threadIdx.x])] = x[threadIdx.x]; }"
THROUGH_HOST = """float h; k<<<1, 64, 0, s>>>(x, y, n); SUM(y, y);
  cudaMemcpy(&h, y, 4, cudaMemcpyDeviceToHost); SCALE(x, z, h);"""
ATOMIC = """__global__ void k(const float* x, float* y, int n) {
  for (int i = threadIdx.x; i < n; i += 64) atomicAdd(y + i / 2, x[i]); }"""


@pytest.mark.parametrize(
    ("body", "kernels", "roundings", "same", "repeats"),
    [
        ("k<<<1, 64, 0, s>>>(x, y, n);" + GATHER, MOVE, {}, True, True),
        ("k<<<1, 64, 0, s>>>(x, y, n);" + GATHER, DOT, {"float32": "n + 1024"}, True, True),
        ("k<<<1, 64, 0, s>>>(x, y, n);" + GATHER, ATOMIC, None, True, False),
        ("SUM(x, y); k<<<1, 64, 0, s>>>(y, z, n);", ATOMIC + KERNELS, None, False, False),
        ("ncclAllReduce(x, z, n, ncclFloat, ncclMax, c, s);", "", {}, True, True),
        ("ncclReduceScatter(x, z, n, ncclFloat, ncclSum, c, s);", "", {"float32": "ranks"}, False, True),
        ("SUM(x, y); SCALE(y, z, 2);", KERNELS, {"float32": "ranks + 1024"}, True, True),
        ("int me; ncclCommUserRank(c, &me); SUM(x, y); SCALE(y, z, me);", KERNELS, None, False, True),
        ("SUM(x, y); SCALE(x, z, 2);", KERNELS, {"float32": "1024"}, False, True),
        (THROUGH_HOST, ATOMIC + KERNELS, None, False, False),
        ("SUM(x, y); k<<<1, n, 0, s>>>(y, z);", SCATTER + KERNELS, None, False, False),
        ("SUM(x, y); someLibrary(y, z, n, s);", KERNELS, None, False, False),
    ],
    ids=[
        "moved",
        "summed",
        "atomics",
        "atomics last",
        "max",
        "scattered",
        "scaled",
        "by rank",
        "own",
        "host",
        "scatter",
        "library",
    ],
)
def test_guarantees_are_those_of_the_baseline(tmp_path, body, kernels, roundings, same, repeats):
    z = ported(tmp_path, function(body, before=kernels)).workload.outputs["z"]
    assert (z.rtol, z.atol, z.same_on_all_ranks, z.deterministic) == (0, 0, same, repeats)
    assert z.roundings == roundings or (roundings is None and z.roundings)


def test_streams_that_nothing_orders_become_one(tmp_path):
    body = "SCALE(x, y, 2); ncclAllReduce(y, z, n, ncclFloat, ncclSum, c, other);"
    port = ported(tmp_path, function(body, "float* x, float* y, float* z, int n, cudaStream_t other"))
    assert "Nothing makes ncclAllReduce" in port.notes and "side_stream" not in port.baseline
    assert "side_stream" in ported(tmp_path, SOURCES / "ring.cu").baseline


def test_a_table_that_no_caller_gives_is_a_question(tmp_path):
    body = "for (int r = 0; r < size; ++r) ncclRecv(y + starts[r], n, ncclFloat, r, c, s);"
    assert ported(tmp_path, function(body, "float* y, const int* starts, int n, int size")).unfilled == ["starts"]


def test_an_input_of_indices_asks_for_its_range(tmp_path):
    gather = "__global__ void k(const float* x, const int* at, float* y) { y[threadIdx.x] = x[at[threadIdx.x]]; }"
    port = ported(
        tmp_path,
        function("k<<<1, n, 0, s>>>(x, at, y); SUM(y, y);", "float* x, int* at, float* y, int n", gather + KERNELS),
    )
    assert "# TODO: it holds indices" in port.manifest and "# TODO: check the shape" in port.manifest


def test_no_guarantee_rests_on_a_value_that_is_still_a_question(tmp_path):
    step = """__global__ void k(const float* x, float* y, int n, bool add) {
        for (int i = threadIdx.x; i < n; i += 64) if (add) atomicAdd(y + i / 2, x[i]); else y[i] = x[i]; }
      void my_step(float* x, float* y, int n, bool add, ncclComm_t c, cudaStream_t s) {
        k<<<1, 64, 0, s>>>(x, y, n, add); ncclBcast(y, n, ncclFloat, 0, c, s); }"""
    calls = "my_step(x, y, n, {}, c, s); for (int t = 0; t < 99; ++t) my_step(x, y, n, false, c, s);"
    agreed, differing = (ported(tmp_path, program(calls.format(first), step)) for first in ("false", "true"))
    assert agreed.workload.outputs["y"].deterministic and not agreed.unfilled
    assert not differing.workload.outputs["y"].deterministic and differing.unfilled == ["add"]
    assert 'ctx.dim("n"), false' in differing.step
