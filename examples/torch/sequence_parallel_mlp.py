"""Llama's gated MLP under sequence parallelism: gather the tokens, multiply, and scatter the sums."""

import torch
import torch.distributed as dist
import torch.nn.functional as F


def step(x, w_gate_up, w_down):
    ranks = dist.get_world_size()
    tokens = x.new_empty(ranks * x.shape[0], x.shape[1])
    dist.all_gather_into_tensor(tokens, x)
    gate, up = F.linear(tokens, w_gate_up).chunk(2, dim=-1)
    partial = F.linear(F.silu(gate) * up, w_down)
    y = torch.empty_like(x)
    dist.reduce_scatter_tensor(y, partial)
    return y


def example_inputs(rank, ranks, *, tokens=2048, hidden=4096, inner=14336):
    x = torch.randn(tokens // ranks, hidden)
    w_gate_up = torch.randn(2 * inner // ranks, hidden) / hidden**0.5
    w_down = torch.randn(hidden, inner // ranks) / inner**0.5
    return x.bfloat16(), w_gate_up.bfloat16(), w_down.bfloat16()
