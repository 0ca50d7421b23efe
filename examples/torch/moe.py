"""A top-k mixture of experts with a fixed capacity: dispatch the tokens, run the local experts, and combine."""

import math

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
import torch.nn.functional as F


def step(x, router_logits, w_up, w_down, top_k=2, capacity_factor=1.25):
    (tokens, hidden), experts, ranks = x.shape, router_logits.shape[1], dist.get_world_size()
    capacity = math.ceil(capacity_factor * tokens * top_k / experts)

    scores, chosen = router_logits.topk(top_k, dim=-1)
    gates, chosen = scores.softmax(-1).to(x.dtype), chosen.flatten()
    place = F.one_hot(chosen, experts).cumsum(0).gather(1, chosen[:, None]).squeeze(1) - 1
    kept = place < capacity
    slot = torch.where(kept, chosen * capacity + place, experts * capacity)  # the others land in a spare row

    sent = x.new_zeros(experts * capacity + 1, hidden)
    sent[slot] = x.repeat_interleave(top_k, dim=0)
    received = funcol.all_to_all_single(sent[:-1], None, None, dist.group.WORLD)

    mine = received.view(ranks, -1, capacity, hidden).transpose(0, 1).flatten(1, 2)
    results = torch.bmm(F.gelu(torch.bmm(mine, w_up)), w_down)
    results = results.view(-1, ranks, capacity, hidden).transpose(0, 1).flatten(0, 2)
    returned = funcol.all_to_all_single(results.contiguous(), None, None, dist.group.WORLD)

    rows = returned[slot.clamp(max=experts * capacity - 1)].view(tokens, top_k, hidden)
    return (rows * (gates * kept.view(tokens, top_k)).unsqueeze(-1)).sum(1)


def example_inputs(rank, ranks, *, tokens=2048, hidden=2048, inner=1024, experts=16):
    x, router_logits = torch.randn(tokens, hidden), torch.randn(tokens, experts)
    w_up = torch.randn(experts // ranks, hidden, inner) / hidden**0.5
    w_down = torch.randn(experts // ranks, inner, hidden) / inner**0.5
    return x.bfloat16(), router_logits, w_up.bfloat16(), w_down.bfloat16()
