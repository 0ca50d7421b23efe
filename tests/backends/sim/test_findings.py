"""Faults other than races, each with a message that leads to it."""

import pytest

from cuco_ray.backends.sim.compiler import compile_kernel
from cuco_ray.backends.sim.evaluator import SimEvaluator

FRAGMENT = "using namespace nvcuda::wmma; fragment<accumulator, 16, 16, 16, float> c{};"
ON_THE_DEVICE = [
    (
        "s.scratch.as<float>()[0] = tile[s.n % 2 + 63]; tile[0] = 1;",
        "out of bounds",
        "byte 256 of __shared__ tile",
    ),
    ("dynamic[threadIdx.x] = 1;", "out of bounds", "dynamic shared memory on rank"),
    ("dynamic[0] = s.x.as<float>()[-1];", "out of bounds", "byte -4 of x"),
    ("dynamic[0] = s.on(s.ranks, s.x)[0];", "out of bounds", "peer's index"),
    ("*reinterpret_cast<float4*>(s.scratch.as<float>() + 1) = *s.x.as<float4>();", "crash", "misaligned"),
    (
        "float4 v = *(float4*)(s.x.as<float>() + 1); *s.flags.as<float>() = v.x + v.w;",
        "crash",
        "reads 16 bytes at a mis",
    ),
    ("*(int2*)(s.flags.as<int>() + 1) = make_int2(0, 1);", "crash", "writes 8 bytes at a misaligned"),
    (FRAGMENT + "load_matrix_sync(c, s.x.as<float>(), 17, mem_row_major);", "crash", "a stride of 68 bytes"),
    (FRAGMENT + "store_matrix_sync(s.flags.as<float>() + 2, c, 16, mem_row_major);", "crash", "misaligned address"),
    (
        "ncclLsaBarrierSession<ncclCoopCta> b(ncclCoopCta(), s.comm, ncclTeamTagLsa(), 9);",
        "out of bounds",
        "lsaBarrierCount",
    ),
    (
        "ncclGin(s.comm, 0).put(ncclTeamWorld(s.comm), 0, s.y.window, 8, s.y.window, 0, s.y.bytes);",
        "out of bounds",
        "target",
    ),
    ("ncclGin(s.comm, 0).waitSignal(ncclCoopCta(), 3, 5);", "hang", "GIN signal 3 to reach 5; it stays at 0"),
    (
        "if (s.rank) s.barrier(); else ncclGin(s.comm, 0).waitSignal(ncclCoopCta(), 0, 1);",
        "hang",
        "arrival at LSA barrier 0 from rank",
    ),
    ("while (!*s.flags.as<int>()) {}", "hang", "volatile"),
    ("if (threadIdx.x) __syncthreads(); else __syncwarp();", "hang", "other lanes"),
    (
        "while (!__syncthreads_or(*s.flags.as<volatile int>())) __nanosleep(9);",
        "hang",
        "spins on byte 0 of the scratch",
    ),
    ("while (s.rank) {}", "hang", "a loop never ends"),
    ("assert(s.n < 0);", "crash", "`s.n < 0` fails"),
    ("s.x.as<float>()[blockIdx.x * 64 + threadIdx.x] = 0;", "inputs changed", "of x on rank"),
]
ON_THE_HOST = [
    ("s.n = *s.x.as<int>();", "crash", "device memory"),
    ("extra<<<1, 2048, 0, ctx.stream>>>(s);", "crash", "2048 threads"),
    ("extra<<<1, 64, 65536, ctx.stream>>>(s);", "crash", "cudaFuncAttributeMaxDynamicSharedMemorySize"),
    (
        "if (ctx.rank) ncclRecv(s.scratch.data, 1, ncclInt, 0, ctx.comm, ctx.stream);",
        "hang",
        "rank 0 to match its ncclRecv",
    ),
    ("ncclBcast(s.scratch.data, 1 + ctx.rank, ncclInt, 0, ctx.comm, ctx.stream);", "hang", "ncclBcast of 8 bytes"),
    ('ctx.tensor("z");', "contract", "workload.yaml has x, y"),
    ("void* p; cudaMallocAsync(&p, 4, ctx.stream);", "contract", "never allocates"),
]


@pytest.mark.parametrize(
    ("where", "line", "statement", "cause", "words"),
    [("device", 7, *case) for case in ON_THE_DEVICE] + [("host", 13, *case) for case in ON_THE_HOST],
)
def test_a_fault_is_rejected_by_name_and_line(simulator, where, line, statement, cause, words):
    verdict = simulator.judge(simulator.blank(**{where: statement}))
    assert (verdict.status, verdict.cause) == ("rejected", cause), verdict.message
    assert words in verdict.message
    assert f"line {line}" in verdict.message


def test_a_launch_must_keep_to_the_kernels_bounds(simulator):
    verdict = simulator.judge(simulator.blank().replace("void extra", "void __launch_bounds__(2 * (8 + 8),\n1) extra"))
    assert verdict.cause == "crash"
    assert "64 threads, and the kernel's __launch_bounds__ allow 32" in verdict.message


def test_an_empty_loop_on_the_host_is_a_hang(simulator):
    assert simulator.judge(simulator.blank(host="for (;;) {}")).cause == "hang"


def test_an_exception_is_a_crash(simulator):
    verdict = simulator.judge(simulator.blank(host='throw std::runtime_error("no luck");'))
    assert verdict.cause == "crash"
    assert "no luck" in verdict.message


@pytest.mark.parametrize(
    "loop",
    [
        {"device": "for (;;) atomicAdd(s.flags.as<int>(), 1);"},
        {"host": "for (;;) cudaMemsetAsync(s.flags.data, 0, 64, ctx.stream);"},
    ],
)
def test_endless_work_is_given_up_without_blame(simulator, loop):
    verdict = simulator.judge(simulator.blank(**loop), sim={"seconds": 0.1})
    assert (verdict.status, verdict.cause) == ("error", "budget")
    assert "sim.seconds" in verdict.message


@pytest.mark.parametrize(
    ("statement", "cause", "words"),
    [
        ("static std::mutex held; held.lock(); held.lock();", "hang", "mutex"),
        ("for (;;) fputs(std::string(1 << 16, 65).c_str(), stderr);", "hang", "printed more than"),
        (
            "for (int i = 0; i < 2000; ++i) memset(*new (char* volatile)(new char[1 << 20]), 1, 1 << 20);",
            "crash",
            "GiB",
        ),
    ],
    ids=["mutex", "stderr", "memory"],
)
def test_a_kernel_that_ties_up_its_host_is_stopped(simulator, statement, cause, words):
    source = f"#include <mutex>\n{simulator.blank(host=statement)}"
    build = compile_kernel(simulator.job(), source)
    job = simulator.job(sandbox={"memory_gib": 0.2})
    judge = SimEvaluator(job)
    judge.start(compile_kernel(simulator.job(), job.workload.baseline))
    verdict = judge.judge(build)
    assert (verdict.status, verdict.cause) == ("rejected", cause), verdict.message
    assert words in verdict.message


@pytest.mark.parametrize(("count", "cause"), [(8, ""), (9, "out of bounds")])
def test_the_final_check_sees_an_index_beyond_a_threads_own_array(simulator, count, cause):
    fill = f"""
        float own[2][4];
        for (int i = 0; i < {count} + s.n / 1000; ++i) own[0][i] = s.x.as<float>()[i];
        tile[threadIdx.x] = own[1][s.rank];
    """
    verdict = simulator.judge(simulator.blank(device=fill), "final", n=20, sim={"long_run_seconds": 0})
    assert verdict.cause == cause, verdict.message
    assert not cause or "own[0][i] =" in verdict.message


def test_the_final_check_sees_an_index_beyond_an_array_on_the_host(simulator):
    host = "static struct { int sizes[2], next; } table; table.sizes[s.rank + 1] = s.n;"
    verdict = simulator.judge(simulator.blank(host=host), "final", n=20, sim={"probe_seconds": 0})
    assert verdict.cause == "out of bounds", verdict.message
    assert "takes element 2 of an array of the type 'int [2]'" in verdict.message
    assert "table.sizes[s.rank + 1]" in verdict.message


@pytest.mark.parametrize(("last", "cause"), [("s.rank", ""), ("s.rank + 1", "out of bounds")])
def test_a_call_may_not_leave_its_result_beyond_an_array(simulator, last, cause):
    verdict = simulator.judge(simulator.blank(host=f"cudaEvent_t made[2]; cudaEventCreate(&made[{last}]);"), n=20)
    assert verdict.cause == cause, verdict.message
    assert not cause or "cudaEventCreate(&made" in verdict.message
