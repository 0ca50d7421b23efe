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
        ("", "k = (ncclFloat == ncclFloat32) + (ncclInt == ncclInt32) + (ncclHalf != ncclBfloat16);", 3),
        ("", "++(++k);", 3),
        ("void configure(float& k);", "configure(k);", None),
        ("", 'CLI::App app; app.add_option("-k", k);', None),
        ("float rate() { static float r = 1; r /= 2; return r; }", "rate(); k = rate();", None),
        ("template<> struct T<int> { static const int v = 2; }; template<> struct T<long> { static const int v = 3; };",
         "k = T<long>::v;", None),
        ("float g = 1; struct Init { Init() { g = 3; } } init;", "k = g;", 3),
        ("float g = 3, h = g;", "g = 5; k = h;", 3),
        ("struct B { float v = 1; B(float a) { v = a; } }; const float A = 3; B b(A);", "k = b.v;", 3),
        ("struct B { float v = 1; B() { v = 3; } }; struct D : B {}; struct E { D d; };", "E e; k = e.d.v;", 3),
        ("struct R { float& v; };", "R r{k}; r.v = 3;", 3),
        ("struct R { const float& v; R(const float& a) : v(a) {} };", "float a = 1; R r(a); a = 3; k = r.v;", 3),
        ("struct B { float v = 3; };", "B a, b = a; a.v = 1; k = b.v;", 3),
        ("struct B { float v; };", "B a{1}, b{3}; float* p = &a.v; a = b; k = *p;", 3),
        ("struct P { float a, b; };", "P p{1, 1}; auto& [a, b] = p; a = 3; k = p.a;", 3),
        ("", "float a = 3; auto f = [=] { return a; }; a = 1; [&] { k = f(); }();", 3),
        ("float g = 1; void f() { g = 3; }", "void (*p)() = f; (*p)(); k = g;", 3),
        ("float f(float a) { static float v = a; return v; }", "f(3); k = f(1);", 3),
        ("", "std::vector<float> v(2); v.back() = std::max({1, 3}); k = v.at(1);", 3),
        ("struct C { float v = 1; void reset() { *this = C{3}; } };", "C a; a.reset(); k = a.v;", 3),
        ("struct C { static float v; }; float C::v = 1;", "C a; a.v = 3; k = C::v;", 3),
        ("struct C { float v; C(int a, int b) : v(a + b) {} };",
         "std::vector<C> v; v.emplace_back(1, 2); auto w = v; w[0].v = 1; for (C e : v) e.v = 2; k = v[0].v;", 3),
        ("struct C { float v = 1; void load(); };", "C a; a.load(); k = a.v;", None),
        ("void set(float& k) { k = 3; }", "std::thread(set, std::ref(k)).join();", None),
        ("void scan(const char* format, ...) { va_list all; vscanf(format, all); }", 'scan("%f", &k);', None),
        ("", "std::vector<float> v; read_all(v); k = v.size();", None),
        ("struct B { float v = 1; B() {} B(const B&) { v = 3; } };", "B a, b = a; k = b.v;", None),
        ("struct A { float v = 1; }; void operator<<(A& a, float b) { a.v = b; }", "A a; a << 3; k = a.v;", None),
        ("", "k = FLAGS_rate;", None),
        ("float f() { return 1; } float g() { return 3; }", "auto p = argc > 1 ? f : g; k = p();", None),
        ("float f(int) { return 1; } float f(long) { return 3; }", "k = f(2L);", None),
        ("struct O { float* p; };", "O o{&k}; configure(&o);", None),
        ("float g = 1; void set() { g = 3; }", "call_back(set); k = g;", None),
        ("float g = 1; struct Guard { ~Guard() { g = 3; } };", "{ Guard guard; } k = g;", None),
        ("union U { float a, b; };", "U u; u.a = 1; u.b = 3; k = u.a;", None),
        ("int f(int d, float& k) { return d ? f(d - 1, k) : k = 3; }", "f(5, k);", None),
        ("", 'app.add_option("-k", k); k = 2; app.parse(argc, argv);', None),
        ("", "std::thread other([&] { k = 3; }); k = 2; other.join();", None),
        ("", "k = 3; goto end; k = 2; end:;", None),
        ("", "try { open_file(); } catch (...) { k = 3; }", None),
        ("", "std::array<float, 2> v{}; v.fill(3); k = v[1];", None),
        ("", "std::vector<float> v(500); for (auto& each : v) each = 3; k = v[400];", None),
        ("", "auto in = open_file(); in >> k;", None),
        ("", "unsigned u = 1; k = u - 2 > 0;", None),
        ("", "*(int*)&k = 0x40400000;", None),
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
        ('const float rate = atof(getenv("R")); void f(float* x, int n, cudaStream_t s) { SCALE(x, x, rate); }',
         "while (n) { f(x, n, s); SUM(x, x); }", "rate"),
    ],
    ids=["captured copy", "buffer by option", "static", "singleton", "device variable", "indices", "constant"],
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


@pytest.mark.parametrize(
    "chosen", ["float k = 1;\n#ifdef RATE\nk = 3;\n#endif\n", "\n#ifndef RATE\n#define RATE 1\n#endif\nfloat k = RATE;"]
)
def test_a_value_that_the_build_may_choose_is_a_question(tmp_path, chosen):
    (tmp_path / "Makefile").write_text("FLAGS = -DRATE=3")
    assert ported(tmp_path, program(f"{chosen} my_step(x, y, n, k, c, s);")).unfilled == ["RATE"]


WORKER = f"""{KERNELS}
struct Job {{ int gpu, gpus; ncclUniqueId id; }};
void* work(void* given) {{
  Job* job = (Job*)given; int n = 4096, gpu = job->gpu; float *x, *y; ncclComm_t c; cudaStream_t s;
  cudaSetDevice(gpu); ncclCommInitRank(&c, job->gpus, job->id, gpu);
  cudaStreamCreate(&s); cudaMalloc(&x, n * 4); cudaMalloc(&y, n * 4);
  {LOOP} {{
    SCALE(x, y, gpu); SUM(y, y);
  }}
}}
int main() {{
  int gpus; cudaGetDeviceCount(&gpus); Job jobs[8]; std::vector<std::thread> threads; pthread_t ids[8];
  for (int i = 0; i < gpus; ++i) {{ jobs[i].gpu = i; jobs[i].gpus = gpus; START }}
}}"""


@pytest.mark.parametrize(
    "start",
    [
        "threads.emplace_back(work, &jobs[i]);",
        "threads.push_back(std::thread([&, i] { work(&jobs[i]); }));",
        "pthread_create(&ids[i], nullptr, work, &jobs[i]);",
    ],
)
def test_each_gpu_may_have_a_thread(tmp_path, start):
    port = ported(tmp_path, WORKER.replace("START", start))
    assert (port.workload.ranks, shapes(port.workload.outputs), port.unfilled) == ((2, 4), {"y": "n"}, [])
    assert "int gpu = ctx.rank;" in port.step


def test_work_that_one_openmp_thread_does_is_refused(tmp_path):
    text = WORKER.replace("START", "work(&jobs[i]);").replace("    SCALE(x", "#pragma omp master\n    SCALE(x")
    with pytest.raises(InputError, match=r"code.cu:15 runs on one GPU only"):
        ported(tmp_path, text)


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
