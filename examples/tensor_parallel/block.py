"""A tensor-parallel transformer block. To swap in the export, change one line: `from fused_linear import step`."""

import torch
import torch.distributed as dist
from row_parallel import step
from torch import nn
from torch.nn import functional

HIDDEN, INNER, HEAD = 512, 2048, 64


class Replicated(torch.autograd.Function):
    """Every rank uses this tensor, so its gradient is the sum of theirs."""

    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        total = gradient.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total


class Block(nn.Module):
    """Each rank has its share of the heads and of the MLP. It computes in bfloat16, with float32 weights."""

    def __init__(self):
        super().__init__()
        ranks = dist.get_world_size()
        self.qkv = nn.Parameter(torch.randn(3 * HIDDEN // ranks, HIDDEN) / HIDDEN**0.5)
        self.out = nn.Parameter(torch.randn(HIDDEN, HIDDEN // ranks) / HIDDEN**0.5)
        self.up = nn.Parameter(torch.randn(INNER // ranks, HIDDEN) / HIDDEN**0.5)
        self.down = nn.Parameter(torch.randn(HIDDEN, INNER // ranks) / INNER**0.5)

    def forward(self, x):
        q, k, v = column_parallel(x, self.qkv).view(1, len(x), 3, -1, HEAD).permute(2, 0, 3, 1, 4)
        heads = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + step(heads[0].transpose(0, 1).flatten(1), self.out.bfloat16())
        return x + step(functional.gelu(column_parallel(x, self.up)), self.down.bfloat16())


def column_parallel(x, weight):
    return Replicated.apply(functional.rms_norm(x, [HIDDEN]).bfloat16()) @ weight.bfloat16().T
