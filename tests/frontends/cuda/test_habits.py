"""The ways in which programs are commonly written: each gives the program's own step, a question or a cure."""

import pytest

from cuco_ray.errors import InputError
from tests.frontends.cuda.ports import KERNELS, SOURCES, STEP, ported, program, shapes

LOOP = "for (int t = 0; t < 99; ++t)"


@pytest.mark.parametrize(
    ("declared", "body", "value"),
    [
        ("namespace a { float v = 2; } namespace b { float v = 3; }", "b::v += 4; k = b::v;", 7),
        ("namespace a { const int v = 2; } namespace b { const int v = 3, w = v; }", "k = b::w;", 3),
        ("struct A { static int f() { return 2; } }; struct B { static int f() { return 3; } };", "k = B::f();", 3),
        ("enum class A { X, Y }; enum class B { Y, X };", "k = int(A::Y);", 1),
        ("template <> int f<float>() { return 2; } template <> int f<double>() { return 3; }", "k = f<double>();", 3),
        ("", "if (rank == 0) k = 3; MPI_Bcast(&k, 1, MPI_FLOAT, 0, MPI_COMM_WORLD);", 3),
        ("struct O { float k; }; O& get() { static O o{2}; return o; }", "get().k = 3; k = get().k;", 3),
        ("struct O { float v; float k() const { return v; } float& k() { return v; } } o;", "o.k() = 3; k = o.v;", 3),
        ("void show(const float& k);", "show(k);", 1),
        ("void configure(float& k);", "configure(k);", None),
        ("", 'CLI::App app; app.add_option("-k", k);', None),
        ("float rate() { static float r = 1; r /= 2; return r; }", "rate(); k = rate();", None),
        ("template<> struct T<int> { static const int v = 2; }; template<> struct T<long> { static const int v = 3; };",
         "k = T<long>::v;", None),
    ],
)  # fmt: skip
def test_a_scalar_is_the_one_that_cpp_means_or_else_a_question(tmp_path, declared, body, value):
    port = ported(tmp_path, program(f"float k = 1; {body} {LOOP} my_step(x, y, n, k, c, s);", STEP + declared))
    assert port.unfilled == ["k"] * (value is None) and (value is None or f'("n"), {value}.0f' in port.step)


@pytest.mark.parametrize(
    ("declared", "body", "asked"),
    [
        ("", "float k = 2; auto f = [=] { SCALE(x, y, k); SUM(y, y); }; k = 3; while (n) f();", "k"),
        ("", "float* out = argc > 1 ? y : z; while (n) { SCALE(x, y, 2); SUM(y, out); }", "out"),
        ("void f(float* x, int n, ncclComm_t c, cudaStream_t s) { static int t; SCALE(x, x, ++t); SUM(x, x); }",
         "while (n) f(x, n, c, s);", "t"),
        ("struct O { float k; }; O& get() { static O o{2}; return o; }",
         "get().k = 3; while (n) { SCALE(x, y, get().k); SUM(y, y); }", "o"),
        ("__device__ float total; __global__ void k(float* y) { atomicAdd(&total, y[threadIdx.x]); }",
         "while (n) { SUM(x, y); k<<<1, 64, 0, s>>>(y); }", "total"),
        ("__global__ void k(int* at, float* y) { y[threadIdx.x] = y[at[threadIdx.x]]; }",
         "int* at; cudaMalloc(&at, 256); while (n) { SUM(x, y); k<<<1, 64, 0, s>>>(at, y); }", "at"),
    ],
    ids=["captured copy", "buffer by option", "static", "singleton", "device variable", "indices"],
)  # fmt: skip
def test_what_a_workload_cannot_keep_is_a_question(tmp_path, declared, body, asked):
    assert ported(tmp_path, program(body, KERNELS + declared)).unfilled == [asked]


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("MPI_Recv(y, 1, MPI_FLOAT, 0, 0, MPI_COMM_WORLD, 0);", "MPI_Recv is neither CUDA nor NCCL"),
        ("y[0] = 0;", "y is used by the host.*Use cudaMemcpy"),
        ("cudaMemcpyToSymbol(gain, host, 4);", "cudaMemcpyToSymbol sets a device variable.*as an argument"),
    ],
)
def test_what_changes_the_device_amid_the_step_is_never_dropped(tmp_path, statement, message):
    text = program(f"while (n) {{ SCALE(x, y, 2);\n{statement}\nSUM(y, z); }}", KERNELS + "__constant__ float gain;")
    with pytest.raises(InputError, match=f"code.cu:{text.splitlines().index(statement) + 1}: {message}"):
        ported(tmp_path, text)


def test_buffers_that_take_turns_stay_two(tmp_path):
    body = f"float* f[] = {{x, y}}; {LOOP} {{ float *a = f[t % 2], *b = f[(t + 1) % 2]; SCALE(a, b, 2); SUM(b, b); }}"
    port = ported(tmp_path, program(body))
    assert (list(port.workload.inputs), list(port.workload.outputs), port.unfilled) == (["a"], ["b"], [])


def test_the_last_stage_of_a_pipeline_is_checked(tmp_path):
    body = """while (n) { if (rank) ncclRecv(x, n, ncclFloat, rank - 1, c, s); SCALE(x, y, 2);
      if (rank < size - 1) ncclSend(y, n, ncclFloat, rank + 1, c, s); }"""
    assert "y" in ported(tmp_path, program(body)).workload.outputs


@pytest.mark.parametrize("given", ['scanf("%d", &m);', "MPI_Bcast(&m, 1, MPI_INT, 0, MPI_COMM_WORLD);"])
def test_a_size_that_is_read_or_broadcast_is_a_dimension(tmp_path, given):
    port = ported(tmp_path, program(f"int m = 512; {given} cudaMalloc(&x, m * 4); my_step(x, x, m, 2, c, s);"))
    assert shapes(port.workload.outputs) == {"x": "m"} and port.workload.shapes["default"] == {"m": 512}


@pytest.mark.parametrize(
    ("made", "ranks", "me", "unfilled"),
    [
        ("ncclCommSplit(c, rank / 4, rank, &c, nullptr);", (4,), "rank % 4", []),
        ("ncclCommSplit(c, rank % 4, rank, &c, nullptr);", (2, 4), "rank / 4", []),
        ("ncclCommInitRank(&c, 2, id, rank % 2);", (2,), "size", ["k"]),
    ],
    ids=["row", "column", "not the world's size"],
)
def test_the_ranks_are_those_of_the_steps_communicator(tmp_path, made, ranks, me, unfilled):
    port = ported(tmp_path, program(f"{made} my_step(x, y, n, {me}, c, s);"))
    assert (port.workload.ranks, port.unfilled) == (ranks, unfilled) and (unfilled or "(ctx.rank)" in port.step)


@pytest.mark.parametrize(("condition", "ordinary"), [("true", False), ("argc > 1", True)])
def test_a_window_that_takes_an_option_leaves_the_tensor_ordinary(tmp_path, condition, ordinary):
    body = f"ncclWindow_t w; if ({condition}) ncclCommWindowRegister(c, y, n * 4, &w, 0); my_step(x, y, n, 2, c, s);"
    assert ported(tmp_path, program(body)).workload.outputs["y"].ordinary == ordinary


def test_a_function_that_mpi_cuts_in_two_is_said_to_be_cut(tmp_path):
    cut = """void f(float* x, float* y, int n, ncclComm_t c, cudaStream_t s) {
      SCALE(x, y, 2); SUM(y, y); MPI_Bcast(&n, 1, MPI_INT, 0, MPI_COMM_WORLD);
      SCALE(y, x, 3); }"""
    assert (
        "part of f(): its work from code.cu:9 on" in ported(tmp_path, program("f(x, y, n, c, s);", KERNELS + cut)).notes
    )


def test_a_gather_must_fit_its_buffer(tmp_path):
    body = "cudaMalloc(&y, 2 * n * 4); ncclAllGather(x, y, n, ncclFloat, c, s);"
    assert ported(tmp_path, program(body)).workload.ranks == (2,)


def test_a_lambda_that_another_function_times_is_the_step(tmp_path):
    timer = f"template <class F> void timed(F f) {{ MPI_Wtime(); {LOOP} f(); MPI_Wtime(); }}"
    body = "timed([&] { scale<<<n / 64, 64>>>(x, y, n, 2); SUM(y, z); });"
    port = ported(tmp_path, program(body, KERNELS + timer))
    assert shapes(port.workload.outputs) == {"z": "n"} and "<<<n / 64, 64, 0, step_stream>>>" in port.step


def test_operators_are_followed_to_the_memory_behind_them(tmp_path):
    declared = """struct Owner { Owner(int n) { cudaMalloc(&p, n * 4); } operator float*() { return p; } float* p; };
      struct View { float* data; __device__ float& operator()(int i) { return data[i]; } };
      __global__ void k(const float* x, View v) { v(threadIdx.x) = x[threadIdx.x]; }"""
    body = "Owner o(64); View v{o}; while (n) { k<<<1, 64, 0, s>>>(x, v); ncclAllGather(o, y, 64, ncclFloat, c, s); }"
    port = ported(tmp_path, program(body, declared))
    assert "x" in port.workload.inputs and "need not fill: p." in port.notes


def test_a_device_vector_is_a_tensor(tmp_path):
    body = "thrust::device_vector<float> v(n, 1); while (n) ncclBcast(v.data().get(), v.size(), ncclFloat, 0, c, s);"
    port = ported(tmp_path, program(body))
    assert shapes(port.workload.outputs) == {"v": "n"} and "ncclBcast(v, v_size," in port.step


def test_a_class_has_the_values_that_its_constructors_and_references_give(tmp_path):
    port = ported(tmp_path, SOURCES / "solver_class.cu")
    assert "options_.dt = 0.25f;" in port.step and "weights = {2.0f, 3.0f, 4.0f};" in port.baseline
    assert shapes(port.workload.outputs) == {"u": "n"} and not port.unfilled


def test_a_step_that_only_a_thread_calls_is_named(tmp_path):
    with pytest.raises(InputError, match=r"call my_step\(\), at code.cu:7.*code.cu:my_step"):
        ported(tmp_path, program("std::thread worker(my_step, x, y, n, 2, c, s);"))


ALL_DEVICES = (SOURCES / "all_devices.cu").read_text()
BY_RANK = """ncclUniqueId id; ncclGroupStart();
  for (int i = 0; i < count; ++i) ncclCommInitRank(comms + i, count, id, i);
  ncclGroupEnd();"""


@pytest.mark.parametrize(
    ("old", "new", "ranks"),
    [
        ("", "", (2, 4)),
        ("cudaGetDeviceCount(&count);", "count = 3;", (3,)),
        ("ncclCommInitAll(comms, count, nullptr);", BY_RANK, (2, 4)),
    ],
    ids=["all", "three", "by rank"],
)
def test_one_process_may_drive_all_gpus(tmp_path, old, new, ranks):
    port = ported(tmp_path, ALL_DEVICES.replace(old, new))
    assert (port.workload.ranks, shapes(port.workload.inputs), port.unfilled) == (ranks, {"x": "n"}, [])
    assert list(port.workload.outputs) == ["all"] and "cudaSetDevice" not in port.baseline
    assert "gpus[ctx.rank].id = ctx.rank;" in port.step


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (">>>(g.x,", ">>>(gpus[0].x,", "code.cu:32: one GPU uses another's gpus"),
        ("n, k, n);", "n, k++, n);", "code.cu:30: one GPU uses another's k"),
        ("ncclGroupStart();", "cudaMemset(comms, 0, 4); ncclGroupStart();", "code.cu:34: cudaMemset runs on one GPU"),
    ],
)
def test_gpus_that_do_not_each_do_the_same_are_refused(tmp_path, old, new, message):
    with pytest.raises(InputError, match=f"{message}.*only the elements"):
        ported(tmp_path, ALL_DEVICES.replace(old, new))
