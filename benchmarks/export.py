"""The CPU time of a call of an installed export, beside ordinary PyTorch operators.

torchrun --nproc-per-node 2 benchmarks/export.py NAME

Calls are only enqueued, in batches too short to fill CUDA's queue, so the GPU's speed does not count, and ranks may
share one. The contenders take turns.
"""

import argparse
import importlib
import os
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

TARGET_US = 10


def microseconds(call: Callable[[], Any], count: int) -> float:
    torch.cuda.synchronize()
    dist.barrier()
    for _ in range(count // 10):  # the wait has cooled the caches
        call()
    start = time.perf_counter()
    for _ in range(count):
        call()
    return (time.perf_counter() - start) / count * 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("name")
    parser.add_argument("--calls", type=int, default=100)
    parser.add_argument("--batches", type=int, default=5)
    arguments = parser.parse_args()
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    dist.init_process_group("gloo")

    package = importlib.import_module(arguments.name)
    spec, ranks = package._workload.SPEC, dist.get_world_size()
    dims = next(shape.largest for shape in spec.shapes if shape.ranks == ranks)
    inputs = [package.buffer(kind.name, **spec.named(dims)).zero_() for kind in spec.inputs]
    step, operator = package.step, getattr(torch.ops, arguments.name).step
    a, b = torch.zeros(2, 256, 256, dtype=torch.bfloat16, device="cuda")
    contenders = {
        f"{arguments.name}.step": lambda: step(*inputs),
        f"torch.ops.{arguments.name}.step": lambda: operator(*inputs),
        "torch.add": lambda: torch.add(a, b),
        "torch.mm": lambda: torch.mm(a, b),
    }
    rounds = [[microseconds(call, arguments.calls) for call in contenders.values()] for _ in range(arguments.batches)]
    if package.counters()["fallback"]:
        raise SystemExit("The kernel did not run.")
    if dist.get_rank() == 0:
        print(
            f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, {spec.describe(dims)}; target {TARGET_US} µs"
        )
        for name, times in zip(contenders, zip(*rounds, strict=True), strict=True):
            print(f"{name:<40}{statistics.median(times):6.1f} µs of CPU ({min(times):.1f} to {max(times):.1f})")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
