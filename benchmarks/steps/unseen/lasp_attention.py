"""Causal linear attention over a sharded sequence (LASP-2): ranks exchange their key-value states, not their tokens."""

import torch
import torch.distributed as dist


def step(q, k, v, log_decay):
    rank, ranks = dist.get_rank(), dist.get_world_size()
    batch, heads, tokens, dim = q.shape
    rate, at = log_decay.view(heads, 1, 1), torch.arange(tokens, device=q.device).view(tokens, 1)
    state = (k * torch.exp(rate * (tokens - 1 - at))).to(k.dtype).mT @ v
    states = state.new_empty(ranks * batch, heads, dim, dim)
    pending = dist.all_gather_into_tensor(states, state, async_op=True)

    decay = torch.exp(rate * (at - at.T).clamp(min=0)).tril().to(q.dtype)
    local = ((q @ k.mT) * decay) @ v

    pending.wait()
    gap = rank - 1 - torch.arange(ranks, device=q.device).view(ranks, 1, 1, 1, 1)
    carry = torch.where(gap >= 0, torch.exp(rate * tokens * gap.clamp(min=0)), 0.0)
    prefix = (states.unflatten(0, (ranks, batch)) * carry).sum(0).to(q.dtype)
    out = (local + (q @ prefix) * torch.exp(rate * (at + 1))).to(q.dtype)
    return out


def example_inputs(rank, ranks, *, batch=6, heads=16, tokens=256, dim=128):
    q, k, v = (torch.randn(batch, heads, tokens, dim) for _ in range(3))
    log_decay = -torch.exp2(-5 - 8 * torch.arange(heads) / heads)
    return (q * dim**-0.5).bfloat16(), k.bfloat16(), v.bfloat16(), log_decay


WEIGHTS = ["log_decay"]
AS_MADE = ["log_decay"]
