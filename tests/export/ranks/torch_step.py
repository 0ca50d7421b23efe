"""The export of the example's PyTorch step on a GPU, beside PyTorch's own NCCL."""

import os
import re
from pathlib import Path

import fused_linear
import torch
import torch.distributed as dist
from cases import counting, main, raising, rank, saying, summed
from torch.testing import assert_close


def inputs(tokens, dtype=torch.bfloat16):
    made = torch.randn(tokens, 256), torch.randn(512, 256) / 16
    return [tensor.to("cuda", dtype).requires_grad_() for tensor in made]


def check(step, x, weight):
    y = step(x, weight)
    y.backward(upstream := torch.randn_like(y))
    assert_close(y.float(), summed(x @ weight.T), rtol=0.02, atol=0.03)
    assert_close((x.grad, weight.grad), (upstream @ weight, upstream.T @ x), rtol=0.02, atol=0.03)


def case_the_kernel_trains_beside_the_nccl_of_pytorch():
    with counting(fused_linear, kernel=4):
        for tokens in (256, 256, 1, 77):
            check(fused_linear.step, *inputs(tokens))
    loaded = Path("/proc/self/maps").read_text()
    assert "LD_PRELOAD" not in os.environ and "/libnccl.so.2" in loaded and re.search(r"/nccl\d+\.so", loaded)
    print("PyTorch's NCCL:", torch.cuda.nccl.version())


def case_opcheck_and_compile():
    torch.library.opcheck(torch.ops.fused_linear.step, inputs(8))
    step = torch.compile(fused_linear.step, fullgraph=True, backend="aot_eager")
    with counting(fused_linear, kernel=2, fallback=1), saying("x is torch.float32"):
        for tokens, dtype in ((8, torch.bfloat16), (9, torch.bfloat16), (9, torch.float32)):
            check(step, *inputs(tokens, dtype))


def case_a_size_outside_the_verified_ones_falls_back_on_all_ranks():
    with counting(fused_linear, fallback=2), saying("not verified with tokens=257"):
        for _ in range(2):
            check(fused_linear.step, *inputs(257))


def case_ranks_that_disagree_get_an_error():
    with raising(fused_linear.DisagreementError, "the ranks disagree"):
        fused_linear.step(*inputs(300 if rank else 30))
    with counting(fused_linear, kernel=1):
        check(fused_linear.step, *inputs(30))


def case_another_process_group():
    name = dist.new_group().group_name
    with counting(fused_linear, kernel=1):
        check(lambda *tensors: torch.ops.fused_linear.step(*tensors, name), *inputs(5))


main(globals())
