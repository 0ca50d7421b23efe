"""Decode attention over a KV cache sharded by position (decode context parallelism).

The ranks share one KV head; token t of a request is cached on rank t % ranks.
Each rank attends with every query head over its own tokens. The partial outputs
are reweighted by their log-sum-exp and reduce-scattered back to the heads' owners.
"""

import torch
import torch.distributed as dist


def step(q, k_cache, v_cache, seq_lens):
    rank, ranks = dist.get_rank(), dist.get_world_size()
    batch, local_heads, head_dim = q.shape
    heads = ranks * local_heads

    q_all = q.new_empty(heads, batch, head_dim)
    dist.all_gather_into_tensor(q_all, q.transpose(0, 1).contiguous())

    scores = torch.bmm(q_all.transpose(0, 1), k_cache.transpose(1, 2)).float() * head_dim**-0.5
    positions = torch.arange(k_cache.shape[1], device=q.device) * ranks + rank
    scores = scores.masked_fill(positions >= seq_lens[:, None, None], float("-inf"))
    lse = torch.logsumexp(scores, dim=-1)
    partial = torch.bmm(torch.softmax(scores, dim=-1).to(q.dtype), v_cache)

    lse_all = lse.new_empty(ranks * batch, heads)
    dist.all_gather_into_tensor(lse_all, lse)
    total = torch.logsumexp(lse_all.view(ranks, batch, heads), dim=0)
    partial = (partial.float() * torch.exp(lse - total).unsqueeze(-1)).to(q.dtype)

    out = q.new_empty(local_heads, batch, head_dim)
    dist.reduce_scatter_tensor(out, partial.transpose(0, 1).contiguous())
    return out.transpose(0, 1).reshape(batch, local_heads * head_dim)


def example_inputs(rank, ranks, *, batch=64, context=4096, heads=32, head_dim=128):
    own = torch.Generator().manual_seed(100 + rank)
    shared = torch.Generator().manual_seed(1)
    q = torch.randn(batch, heads // ranks, head_dim, generator=own).bfloat16()
    k_cache = torch.randn(batch, context // ranks, head_dim, generator=own).bfloat16()
    v_cache = torch.randn(batch, context // ranks, head_dim, generator=own).bfloat16()
    # Every request has at least one token on every rank.
    seq_lens = torch.randint(max(ranks, context // 2), context + 1, (batch,), generator=shared)
    return q, k_cache, v_cache, seq_lens
