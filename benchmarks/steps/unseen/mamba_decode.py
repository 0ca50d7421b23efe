"""One decode token of a tensor-parallel Mamba-2 mixer: state update, gated norm over all heads, output projection."""

import torch
import torch.distributed as dist
import torch.nn.functional as F

WEIGHTS = ["a_log", "skip", "norm_weight", "w_out"]


def step(state, x, z, dt, b, c, a_log, skip, norm_weight, w_out):
    dt = F.softplus(dt.float())[:, :, None, None]
    decay = torch.exp(-a_log.exp()[:, None, None] * dt)
    updated = state * decay + dt * x[..., None] * b[:, None, None, :]
    state.copy_(updated)
    y = (updated * c[:, None, None, :]).sum(-1) + skip[:, None] * x
    y = (y * F.silu(z.float())).flatten(1)
    squares = y.square().sum(-1, keepdim=True)
    dist.all_reduce(squares)
    y = y * torch.rsqrt(squares / (y.shape[1] * dist.get_world_size()) + 1e-5)
    out = F.linear(y.to(x.dtype) * norm_weight, w_out)
    dist.all_reduce(out)
    return out


def example_inputs(rank, ranks, *, batch=48, heads=128, head_dim=64, d_state=128, hidden=4096):
    local, inner = heads // ranks, heads // ranks * head_dim
    state = torch.randn(batch, local, head_dim, d_state).bfloat16()
    x, z = (torch.randn(batch, local, head_dim).bfloat16() for _ in range(2))
    b, c = (torch.randn(batch, d_state).bfloat16() for _ in range(2))
    dt = (torch.randn(batch, local) - 4).bfloat16()
    a_log, skip = torch.log(1 + 15 * torch.rand(local)), 0.5 + torch.rand(local)
    norm_weight = (1 + 0.1 * torch.randn(inner)).bfloat16()
    w_out = (torch.randn(hidden, inner) * (inner * ranks) ** -0.5).bfloat16()
    return state, x, z, dt, b, c, a_log, skip, norm_weight, w_out
