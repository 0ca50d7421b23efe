"""Times attention.cuh beside PyTorch's scaled_dot_product_attention on the same SMs. Needs PyTorch and a GPU.

    python benchmarks/attention.py

Each row is one rank's work at a shape of flash_attention or ulysses_attention, on that rank's share of the GPU.
PyTorch's time is that of its fastest back end.
"""

import ctypes
import statistics
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from cuco_ray import parts, workloads
from cuco_ray.backends import cache, process
from cuco_ray.backends.cuda import toolchain

SOURCE = Path(__file__).with_suffix(".cu")
SMS = {4: 24, 2: 56}  # of each rank, when so many share an H100
SAMPLES = 15


def build(arch: str) -> Path:
    tools, source = toolchain.find(), SOURCE.read_text()

    def fill(folder: Path) -> None:
        flags = [
            *tools.compile_flags(arch),
            f"-I{parts.FOLDER}",
            "-shared",
            "-Xcompiler=-fPIC",
            "-Xlinker=--as-needed",
        ]
        done = process.run(
            [tools.nvcc, SOURCE, "-o", folder / "attention.so", *flags, *tools.link_flags()], seconds=600
        )
        if done.code != 0:
            raise SystemExit(done.output)

    key = cache.digest([tools.identity, arch, source, *parts.installed().values()])
    return cache.entry("benchmark", key, fill) / "attention.so"


def stream_on(sms: int) -> int:
    """A stream of a green context with this many SMs."""
    from cuda.bindings import driver

    def value(result: tuple[Any, ...]) -> Any:
        if result[0] != driver.CUresult.CUDA_SUCCESS:
            raise SystemExit(f"Cannot set {sms} SMs aside: {result[0].name}")
        return result[1]

    device = value(driver.cuDeviceGet(0))
    every_sm = value(driver.cuDeviceGetDevResource(device, driver.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM))
    share = value(driver.cuDevSmResourceSplitByCount(1, every_sm, 0, sms))[0]
    flags = driver.CUgreenCtxCreate_flags.CU_GREEN_CTX_DEFAULT_STREAM
    context = value(driver.cuGreenCtxCreate(value(driver.cuDevResourceGenerateDesc([share], 1)), device, flags))
    return int(value(driver.cuGreenCtxStreamCreate(context, driver.CUstream_flags.CU_STREAM_NON_BLOCKING, 0)))


def median_us(launch: Callable[[], object]) -> float:
    import torch

    launch()
    torch.cuda._sleep(5_000_000)  # lets the host run ahead, so that its time does not count
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(SAMPLES + 1)]
    marks[0].record()
    for mark in marks[1:]:
        launch()
        mark.record()
    marks[-1].synchronize()
    return 1000 * statistics.median(map(torch.cuda.Event.elapsed_time, marks, marks[1:]))


def measure(library: ctypes.CDLL, sms: int, heads: int, kv_heads: int, queries: int, keys: int, dim: int) -> str:
    """With as many queries as keys, the mask is causal."""
    import torch
    from torch.nn.attention import SDPBackend, sdpa_kernel

    causal, shared = queries == keys, heads // kv_heads
    sizes = [(heads, queries), (kv_heads, keys), (kv_heads, keys)]
    q, k, v = (torch.randn(1, *size, dim, device="cuda").bfloat16() for size in sizes)
    sdpa = partial(torch.nn.functional.scaled_dot_product_attention, is_causal=causal)
    expected = sdpa(q.float(), *(x.float().repeat_interleave(shared, dim=1) for x in (k, v)))
    theirs = {}
    for name, backend in {"cuDNN": SDPBackend.CUDNN_ATTENTION, "flash": SDPBackend.FLASH_ATTENTION}.items():
        with sdpa_kernel(backend):
            theirs[name] = median_us(partial(sdpa, q, k, v, enable_gqa=shared > 1))
    times, errors = [], []
    for portable in (0, 1):
        out = torch.full_like(q, torch.nan)
        addresses = [torch.cuda.current_stream().cuda_stream, *(tensor.data_ptr() for tensor in (q, k, v, out))]
        arguments = [int(causal), portable, sms, *map(ctypes.c_void_p, addresses), heads, kv_heads, queries, keys, dim]
        times.append(median_us(partial(library.attention, *arguments)))
        errors.append(float((out - expected).norm() / expected.norm()))
    if not all(error < 0.01 for error in errors):
        raise SystemExit(f"Wrong results at dim {dim}: relative errors {errors}")
    fastest = min(theirs, key=theirs.__getitem__)
    cells = [
        "causal" if causal else "none",
        f"{heads}/{kv_heads}",
        keys,
        dim,
        sms,
        f"{theirs[fastest]:.0f} ({fastest})",
    ]
    cells += [f"{times[0]:.0f}", f"{theirs[fastest] / times[0]:.0%}", f"{times[1]:.0f}"]
    return f"| {' | '.join(map(str, cells))} |"


def shapes(name: str, ranks: int) -> list[dict[str, int]]:
    workload = workloads.load(name)
    return [workload.largest_dims(shape, ranks) for shape in workload.shapes if shape != "sim"]


def main() -> None:
    import torch

    major, minor = torch.cuda.get_device_capability()
    library = ctypes.CDLL(str(build("sm_90a" if major == 9 else f"sm_{major}{minor}")))
    print(f"Measured on an {torch.cuda.get_device_name()} with PyTorch {torch.__version__}; medians in µs.\n")
    print("| mask | heads | keys | dim | SMs | SDPA | `attention.cuh` | of SDPA's speed | portable path |")
    print("|---" * 9 + "|")
    torch.zeros(1, device="cuda")  # makes the context that the green ones divide
    for ranks, sms in SMS.items():
        with torch.cuda.stream(torch.cuda.ExternalStream(stream_on(sms))):
            for dims in shapes("flash_attention", ranks):
                heads, keys = dims["heads"], dims["sequence"]
                print(measure(library, sms, heads, heads, keys // ranks, keys, dims["dim"]), flush=True)
            for dims in shapes("ulysses_attention", ranks):
                heads, kv_heads, keys = dims["heads"] // ranks, dims["kv_heads"] // ranks, dims["sequence"]
                print(measure(library, sms, heads, kv_heads, keys, keys, dims["dim"]), flush=True)


if __name__ == "__main__":
    main()
